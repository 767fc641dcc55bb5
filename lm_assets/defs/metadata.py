"""A result's metrics, as the UI shows them."""

from typing import Any

import dagster as dg

from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import Shown
from lm_assets.reports.figures import as_markdown
from lm_assets.store.outputs import output_path
from lm_assets.store.result import Result


def describe(graph: Graph, result: Result, built: bool) -> dict[str, Any]:
    """In order: the kind's headline entries, the path, the kind's `metadata`, and the other metrics."""
    kind = graph.kinds[result.manifest["asset"]]
    metrics = {key: value for key, value in result.metrics.items() if isinstance(value, int | float | str)}
    path = result.location if kind.partitioned else output_path(graph.store, graph.name, kind.name)
    shown: dict[str, Any] = {"path": Shown("path", path)}
    shown |= {f"no {fast}": reason for fast, reason in result.metrics.get("fallbacks", {}).items()}
    shown |= (of_kind := kind.metadata(graph, result)) | {"reused": not built}
    shown |= {key: value for key, value in metrics.items() if key not in of_kind}
    first = [key for key in (*kind.headline, *kind.counted) if key in shown]
    return {key: _entry(shown[key]) for key in (*first, *shown)}


def rounded(value: Any) -> Any:
    """To four digits, or to a whole number if that is longer."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}")


def _entry(value: Any) -> Any:
    if not isinstance(value, Shown):
        return rounded(value)
    if drawn := as_markdown(value):
        return dg.MetadataValue.md(drawn)
    if value.form != "table":
        return getattr(dg.MetadataValue, value.form)(value.value)
    header, *rows = value.value
    schema = dg.TableSchema([dg.TableColumn(name) for name in header])
    records = [dg.TableRecord(dict(zip(header, row, strict=True))) for row in rows]
    return dg.MetadataValue.table(records, schema)
