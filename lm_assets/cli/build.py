"""`lm-assets build`."""

import math
import shlex
from contextlib import suppress

from lm_assets.assets.kinds import KINDS, open_graph
from lm_assets.assets.sweep.sweep import Sweep, compared_by
from lm_assets.cli.building import build_here, print_output, project_variables
from lm_assets.errors import UserError
from lm_assets.recipe.loader import all_recipes, drops_losers, sweep_won_by, variant_names
from lm_assets.recipe.overrides import parse
from lm_assets.registry import references
from lm_assets.registry.opening import open_project
from lm_assets.registry.recorded import EXPORT_SECTIONS, EXPORTS, export_node
from lm_assets.registry.variants import save_variant, variants_of
from lm_assets.store.outputs import current_output
from lm_assets.store.store import Store


def run(asset: str | None, recipe: str | None, settings: list[str], json: bool) -> None:
    with project_variables():
        store = open_project()
        ref, asset = _named(store, recipe, asset)
        exports = any(kind.name == asset for kind in EXPORTS)
        retrains = any(key.partition(".")[0] not in EXPORT_SECTIONS for key in parse(settings))
        if not references.names_a_stored_model(store, ref, exports) or retrains:
            recipe = references.recipe_behind(store, ref)
        elif not (recipe := references.recipe_giving(store, model := references.find_model(store, ref))):
            if not (asset and exports):
                raise UserError(
                    f"No recipe gives `{ref}` now, so only its exports can be built, as in `lm-assets build "
                    f"{ref}/gguf_model`. `lm-assets trace {ref}` shows where it came from."
                )
            build_here(node := export_node(store, ref, model, asset, settings))
            return print_output(store, node.recipe, asset) if json else None
        targets = _targets(store, recipe, asset, settings)
        for name in targets:
            save_variant(store, name)
        first = next(iter(targets))
        open_graph(store, first).warm_up([targets[first]])
        with suppress(OSError):  # The run says what is wrong with the store.
            store.save_file_hashes()

    # Only now, so that the workers' template imports torch meanwhile.
    from lm_assets.defs.launch import launch, project_history

    with project_history() as history:
        # A URL may hold a password, so it stays out of the history.
        shown = [f"{text.partition('=')[0]}=..." if "://" in text else text for text in settings]
        tags = {"lm_assets/set": shlex.join(shown)} if settings else {}
        if not launch(history, store.project, targets, tags):
            hint = _stored_export_hint(store, recipe, asset) if exports else ""
            raise UserError(f"The build failed.{hint}")
        if settings:
            print(_next_steps(list(targets)))
        for name, built in _best_last(store, targets) if json else ():
            print_output(store, name, built)


def _named(store: Store, recipe: str | None, asset: str | None) -> tuple[str, str | None]:
    """The asset may also be written as Dagster's key, `RECIPE/ASSET`, or be a recipe's name."""
    owner, _, name = (asset or "").rpartition("/")
    recipes = set(all_recipes(store.project)) - {kind.name for kind in KINDS}
    if not owner and (name in recipes or sweep_won_by(store.project, name)):
        owner, name = name, ""
    if owner and recipe not in (None, owner):
        raise UserError(f"`{asset}` and `--recipe {recipe}` name two recipes; keep one.")
    return owner or recipe or "default", name.lower().replace("-", "_") or None


def _targets(store: Store, recipe: str, asset: str | None, settings: list[str]) -> dict[str, str]:
    """Each recipe's asset. With an asset or with `--set`, a sweep stands for each of its variants."""
    swept = bool(variant_names(store.project, recipe))
    if settings and (asset == Sweep.name or (swept and not asset and drops_losers(store.project, recipe))):
        raise UserError(f"--set: `{recipe}` compares the variants that its file lists; edit that file.")
    if swept and not (asset or settings):
        asset = Sweep.name
    names, targets = [recipe] if asset == Sweep.name else variants_of(store, recipe, settings), {}
    for name in names:
        graph = open_graph(store, name)
        usual = compared_by(graph.recipe) if names[1:] else graph.recipe.result_asset
        targets[name] = wanted = asset or usual
        if wanted not in graph.layout or graph.kinds[wanted].partitioned:
            graph.node(wanted)  # It says what the recipe has.
    return targets


def _best_last(store: Store, targets: dict[str, str]) -> list[tuple[str, str]]:
    """A sweep comes first, and then its finished variants. The others go by their validation loss."""
    models = references.recipe_models(store)

    def loss(name: str) -> float:
        manifest = store.manifest(*models[name]) if name in models else None
        return manifest["metrics"].get("val_loss", math.inf) if manifest else math.inf

    listed = sorted(targets.items(), key=lambda target: -loss(target[0]))
    for name in [name for name, asset in listed if asset == Sweep.name]:
        sweep = current_output(store, name, Sweep.name)
        finished = sweep.manifest["inputs"]["variants"]
        ranked = [row[0] for row in sweep.metrics["table"][1:] if row[0] in finished]
        listed += [(variant, models[variant][0]) for variant in reversed(ranked)]
    return listed


def _stored_export_hint(store: Store, recipe: str, asset: str | None) -> str:
    with suppress(UserError):
        if not references.recipe_giving(store, model := references.find_model(store, recipe)):
            return f" To export its last model as it is: lm-assets build {model.fingerprint[:12]}/{asset}"
    return ""


def _next_steps(names: list[str]) -> str:
    if len(names) > 1:
        return f"To compare the {len(names)} variants: lm-assets compare {' '.join(names)}"
    return f"This variant is `{names[0]}`. Other commands take that name, as in `lm-assets chat {names[0]}`."
