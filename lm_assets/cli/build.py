"""`lm-assets build`."""

import math
import shlex
from json import dumps
from pathlib import Path

from lm_assets.assets.kinds import KINDS, open_graph
from lm_assets.assets.variants import save_variant, variants_of
from lm_assets.defs.launch import launch, project_history
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.recipe.loader import recipe_names
from lm_assets.recipe.overrides import saved_overrides
from lm_assets.store.outputs import current_output, output_path
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store


def run(asset: str | None, recipe: str | None, settings: list[str], json: bool) -> None:
    with project_history() as history:
        store = open_store(Path.cwd())
        recipe, asset = _named(store, recipe, asset)
        graphs = [open_graph(store, name) for name in variants_of(store, recipe, settings)]
        assets = {graph.name: _target(graph, asset, swept=len(graphs) > 1) for graph in graphs}
        for name in assets:
            save_variant(store, name)
        # A URL may hold a password, so it stays out of the history.
        shown = [f"{own.partition('=')[0]}=..." if "://" in own else own for own in settings]
        tags = {"lm_assets/set": shlex.join(shown)} if settings else {}
        if not launch(history, store.project, assets, tags):
            raise UserError("The build failed.")
        results = {name: current_output(store, name, own) for name, own in assets.items()}
        if settings or len(graphs) > 1:
            print(_next_steps(list(assets), None if settings else recipe))
        for graph in sorted(graphs, key=_loss, reverse=True) if json else ():
            name, result = graph.name, results[graph.name]
            path = str(output_path(store, name, assets[name]))
            print(
                dumps(
                    {"recipe": name, "asset": assets[name], "path": path, "fingerprint": result.fingerprint}
                )
            )


def _named(store: Store, recipe: str | None, asset: str | None) -> tuple[str, str | None]:
    """The asset may also be written as Dagster's key, `RECIPE/ASSET`, or be a recipe's name."""
    owner, _, own = (asset or "").rpartition("/")
    recipes = {*recipe_names(store.project), *saved_overrides(store.project)} - {kind.name for kind in KINDS}
    if not owner and own in recipes:
        owner, own = own, ""
    if owner and recipe not in (None, owner):
        raise UserError(f"`{asset}` and `--recipe {recipe}` name two recipes; keep one.")
    return owner or recipe or "default", own.lower().replace("-", "_") or None


def _target(graph: Graph, asset: str | None, swept: bool) -> str:
    """A sweep's variants get all the figures that they are compared by."""
    asset = asset or ("evaluation" if swept and graph.recipe.evaluation else graph.recipe.result_asset)
    if asset not in graph.layout or graph.kinds[asset].partitioned:
        graph.node(asset)  # It says what the recipe has.
    return asset


def _loss(graph: Graph) -> float:
    try:
        model = current_output(graph.store, graph.name, graph.recipe.result_asset)
    except UserError:
        return math.inf
    return model.metrics.get("val_loss", math.inf)


def _next_steps(names: list[str], sweep: str | None) -> str:
    if len(names) > 1:
        return f"To compare the {len(names)} variants: lm-assets compare {sweep or ' '.join(names)}"
    return f"This variant is `{names[0]}`. Other commands take that name, as in `lm-assets chat {names[0]}`."
