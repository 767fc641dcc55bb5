"""Builds the variant of a recipe that leaves some training rows out."""

import json
from collections.abc import Iterable

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.builder import Builder
from lm_assets.progress import Log
from lm_assets.recipe.loader import load_recipe
from lm_assets.registry.variants import save_variant, variants_of
from lm_assets.store.result import Result
from lm_assets.store.store import Store


def build_without(store: Store, recipe: str, ids: Iterable[str], log: Log) -> tuple[str, Result]:
    """The name and the model of the variant that `--set data.leave_out=[...]` makes."""
    left_out = sorted({*load_recipe(store.project, recipe).data.leave_out, *ids})
    (name,) = variants_of(store, recipe, [f"data.leave_out={json.dumps(left_out)}"])
    save_variant(store, name)
    graph = open_graph(store, name)
    return name, Builder(store, log).result(graph.node(graph.recipe.result_asset))
