"""`lm-assets build`."""

import math
import shlex
from json import dumps
from pathlib import Path

from lm_assets.assets.kinds import KINDS, open_graph
from lm_assets.assets.sweep.sweep import Sweep, compared_by
from lm_assets.assets.sweep.winners import plain_name
from lm_assets.defs.launch import launch, project_history
from lm_assets.errors import UserError
from lm_assets.recipe.loader import drops_losers, recipe_names, sweep_won_by
from lm_assets.recipe.overrides import saved_overrides
from lm_assets.registry.references import find_model, recipe_behind, recipe_models
from lm_assets.registry.variants import save_variant, variants_of
from lm_assets.store.outputs import current_output, output_path
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store


def run(asset: str | None, recipe: str | None, settings: list[str], json: bool) -> None:
    with project_history() as history:
        store = open_store(Path.cwd())
        recipe, asset = _named(store, recipe, asset)
        assets = _targets(store, _recipe_giving(store, recipe, asset, settings), asset, settings)
        for name in assets:
            save_variant(store, name)
        # A URL may hold a password, so it stays out of the history.
        shown = [f"{own.partition('=')[0]}=..." if "://" in own else own for own in settings]
        tags = {"lm_assets/set": shlex.join(shown)} if settings else {}
        if not launch(history, store.project, assets, tags):
            raise UserError("The build failed.")
        if settings:
            print(_next_steps(list(assets)))
        if json and assets.get(recipe) == Sweep.name and not asset:  # `halving` selects no variant.
            winner = current_output(store, recipe, Sweep.name).metrics["winner"]
            assets = ({winner["recipe"]: winner["asset"]} if winner else {}) | assets
        for name in _best_last(store, assets) if json else ():
            entry = {
                "recipe": name,
                "asset": assets[name],
                "path": str(output_path(store, name, assets[name])),
            }
            print(dumps(entry | {"fingerprint": current_output(store, name, assets[name]).fingerprint}))


def _named(store: Store, recipe: str | None, asset: str | None) -> tuple[str, str | None]:
    """The asset may also be written as Dagster's key, `RECIPE/ASSET`, or be a recipe's name."""
    owner, _, own = (asset or "").rpartition("/")
    recipes = {*recipe_names(store.project), *saved_overrides(store.project)} - {kind.name for kind in KINDS}
    if not owner and (own in recipes or sweep_won_by(store.project, own)):
        owner, own = own, ""
    if owner and recipe not in (None, owner):
        raise UserError(f"`{asset}` and `--recipe {recipe}` name two recipes; keep one.")
    return owner or recipe or "default", own.lower().replace("-", "_") or None


def _recipe_giving(store: Store, ref: str, asset: str | None, settings: list[str]) -> str:
    """A tag or a fingerprint stands for the recipe that trained it, while that still gives the same model."""
    if (recipe := recipe_behind(store, ref)) != plain_name(store, ref) and not settings:
        graph = open_graph(store, recipe)
        now = graph.node(graph.recipe.result_asset)
        if now.pending or now.fingerprint != find_model(store, ref).fingerprint:
            raise UserError(
                f"`{ref}` was trained by `{recipe}`, whose file or data has changed since. To build its "
                f"{asset or 'model'}, put those back as `lm-assets trace {ref}` shows them."
            )
    return recipe


def _targets(store: Store, recipe: str, asset: str | None, settings: list[str]) -> dict[str, str]:
    """Each recipe's asset. A sweep's variants get all that they are compared by, and the sweep its table."""
    if asset == Sweep.name and settings:
        raise UserError("--set: `sweep` compares the variants that a recipe's file lists; leave one out.")
    names = [recipe] if asset == Sweep.name else variants_of(store, recipe, settings)
    if len(names) > 1 and not asset and drops_losers(store.project, recipe):
        if settings:
            raise UserError(f"--set: `halving` takes the variants that `{recipe}` lists; edit its file.")
        return _targets(store, recipe, Sweep.name, [])
    found, swept = {}, len(names) > 1 or not (settings or names == [recipe])
    for name in names:
        graph = open_graph(store, name)
        found[name] = own = asset or (compared_by(graph.recipe) if swept else graph.recipe.result_asset)
        if own not in graph.layout or graph.kinds[own].partitioned:
            graph.node(own)  # It says what the recipe has.
    return found | ({recipe: Sweep.name} if swept and not (asset or settings) else {})


def _best_last(store: Store, assets: dict[str, str]) -> list[str]:
    """The sweep's winner comes last, and the others are in the order of their validation loss."""
    tables = [name for name in assets if assets[name] == Sweep.name]
    winners = [
        (current_output(store, name, Sweep.name).metrics["winner"] or {}).get("recipe") for name in tables
    ]
    models = recipe_models(store)

    def loss(name: str) -> float:
        manifest = store.manifest(*models[name]) if name in models else None
        return manifest["metrics"].get("val_loss", math.inf) if manifest else math.inf

    return sorted(assets, key=lambda name: (name not in tables, name in winners, -loss(name)))


def _next_steps(names: list[str]) -> str:
    if len(names) > 1:
        return f"To compare the {len(names)} variants: lm-assets compare {' '.join(names)}"
    return f"This variant is `{names[0]}`. Other commands take that name, as in `lm-assets chat {names[0]}`."
