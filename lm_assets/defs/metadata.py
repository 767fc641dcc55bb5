"""A result's metrics, as the UI shows them."""

from typing import Any

import dagster as dg

from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import Shown
from lm_assets.store.result import Result


def describe(graph: Graph, result: Result, built: bool) -> dict[str, Any]:
    shown = {key: value for key, value in result.metrics.items() if isinstance(value, int | float | str)}
    shown |= {f"no {path}": reason for path, reason in result.metrics.get("fallbacks", {}).items()}
    own = {"reused": not built, "path": Shown("path", result.location)}
    own |= graph.kinds[result.manifest["asset"]].metadata(graph, result)
    return shown | {
        key: getattr(dg.MetadataValue, value.form)(value.value) if isinstance(value, Shown) else value
        for key, value in own.items()
    }
