"""Has the back end get ready for a run's first job, while the run builds its data."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from lm_assets.defs.catalogue import asset_key
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import with_upstream
from lm_assets.errors import UserError


@lru_cache(maxsize=8)
def _considered(run_id: str) -> set[str]:
    return set()


def warm_up(run: Any, graph: Graph) -> None:
    """Does nothing unless a model must run to build what the Dagster run selects."""
    if graph.name in (considered := _considered(run.run_id)):
        return
    considered.add(graph.name)
    for asset in graph.layout:
        selected = not run.asset_selection or asset_key(graph.name, asset) in run.asset_selection
        if selected and (graph.kinds[asset].gpu or graph.has_gpu_upstream(asset)):
            with suppress(UserError, OSError):  # The asset's own op says what is wrong.
                if any(node.gpu and not node.stored() for node in with_upstream([graph.node(asset)])):
                    return graph.resolved.backend.warm_up(graph.recipe.train.processes)
