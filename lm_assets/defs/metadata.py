"""A result's metrics, as the UI shows them."""

import re
import shlex
from itertools import accumulate
from typing import Any

import dagster as dg

from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import Shown
from lm_assets.reports.figures import as_markdown, pictures_markdown
from lm_assets.reports.thumbnails import sample_pictures
from lm_assets.store.outputs import output_path
from lm_assets.store.result import Result
from lm_assets.text_tables import display_width

_DIALOG_LENGTH = 1000
"""Markdown of this length opens in a wide dialog. Any shorter is shown in the page, in a narrow column."""
_COLUMN_WIDTH = 42
"""The characters that fit in that column, in a window 1,440 pixels wide."""
_LEADING_COLUMNS = 3


def describe(graph: Graph, result: Result, built: bool) -> dict[str, Any]:
    """In order: the kind's headline entries, the path and the report, its `metadata`, and other metrics."""
    kind = graph.kinds[result.manifest["asset"]]
    metrics = {key: value for key, value in result.metrics.items() if isinstance(value, int | float | str)}
    path = result.location if kind.partitioned else output_path(graph.store, graph.name, kind.name)
    shown: dict[str, Any] = {"path": Shown("path", path)}
    if kind.trained or kind.name in ("evaluation", "sweep"):
        shown["report"] = _report_command(graph, result)
    shown |= {f"no {fast}": reason for fast, reason in result.metrics.get("fallbacks", {}).items()}
    shown |= (of_kind := kind.metadata(graph, result)) | {"reused": not built}
    if "sample" in of_kind and (pictures := sample_pictures(graph.store, result)):
        shown["sample"] = Shown("md", f"{pictures_markdown(pictures)}\n\n{as_markdown(of_kind['sample'])}")
    shown |= {key: value for key, value in metrics.items() if key not in of_kind}
    first = [key for key in (*kind.headline, *kind.counted) if key in shown]
    entries: dict[str, Any] = {}
    for key in dict.fromkeys([*first, *shown]):
        if isinstance(value := shown[key], Shown) and value.form == "table":
            entries |= {key: _leading_columns(value.value), "all columns": _entry(value)}
        else:
            entries[key] = _entry(value)
    return entries


def _report_command(graph: Graph, result: Result) -> str:
    """A browser follows no link from a page to a local file, and a file written now would go stale."""
    ref = graph.name
    if graph.recipe.sweep and result.manifest["asset"] != "sweep":  # The name would stand for the variants.
        ref = result.manifest["inputs"].get(graph.recipe.result_asset, result.fingerprint)[:12]
    return f"cd {shlex.quote(str(graph.store.project))} && lm-assets report {shlex.quote(ref)} --open"


def rounded(value: Any) -> Any:
    """To four digits, or to a whole number if that is longer."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}")


def _entry(value: Any) -> Any:
    if not isinstance(value, Shown):
        return rounded(value)
    if (text := as_markdown(value)) is None:
        return getattr(dg.MetadataValue, value.form)(value.value)
    fits = max(map(display_width, text.split("\n"))) <= _COLUMN_WIDTH
    return dg.MetadataValue.md(text if fits else text.ljust(_DIALOG_LENGTH, "\n"))


def _leading_columns(rows: list[list[str]]) -> dg.TableMetadataValue:
    """Those that fit in the page's narrow column, where a cell breaks at spaces and hyphens."""
    words = (re.split("[ -]", " ".join(column)) for column in zip(*rows, strict=True))
    ends = accumulate(max(map(display_width, column)) + 2 for column in words)
    header = rows[0][: min(_LEADING_COLUMNS, max(1, sum(end <= _COLUMN_WIDTH for end in ends)))]
    records = [dg.TableRecord(dict(zip(header, row, strict=False))) for row in rows[1:]]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in header]))
