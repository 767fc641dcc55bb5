"""`lm-assets plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Any

from lm_assets.assets.kinds import open_graph
from lm_assets.progress import duration, printable
from lm_assets.reports import estimate as estimating
from lm_assets.reports.plan import plan
from lm_assets.store.shared import open_store

_FILES_LISTED = 20


def run(recipe: str, json: bool, estimate: bool, asset: str | None) -> None:
    graph = open_graph(open_store(Path.cwd()), recipe)
    if json:
        print(dumps(asdict(estimating.estimate(graph)) if estimate else plan(graph, asset), indent=2))
        return
    if not estimate:
        entries = plan(graph, asset)
        print(printable("\n".join(_actions(entries))))
        if not any(e["asset"] == graph.recipe.result_asset and e["action"] == "build" for e in entries):
            return
        print()
    print("\n".join(_costs(estimating.estimate(graph))))


def _actions(entries: list[dict[str, Any]]) -> Iterator[str]:
    reused = [entry for entry in entries if entry["partition"] and entry["action"] == "reuse"]
    brief = len(reused) > _FILES_LISTED
    shown = [entry for entry in entries if not (brief and entry["partition"] and entry["action"] == "reuse")]
    labels = [entry["asset"] + (f"[{entry['partition']}]" if entry["partition"] else "") for entry in shown]
    width = max(map(len, labels))
    for entry, label in zip(shown, labels, strict=True):
        yield f"{entry['action']}  {label:<{width}}  {entry['reason']}"
    if brief:
        yield f"reuse  {len(reused):,} partitions"


def _costs(found: estimating.Estimate) -> Iterator[str]:
    about, parts = "about" if found.counted else "up to", []
    if found.steps:
        parts += [f"{found.steps:,} steps", f"{about} {found.tokens:,} tokens"]
    if found.memory_gb:
        parts.append(f"{about} {found.memory_gb:,.1f} GB")
    if found.seconds:
        parts.append(f"{about} {duration(max(found.seconds, 1))} in steps")
    if parts:
        yield f"Training takes {', '.join(parts)}."
    if not found.memory_gb:
        yield "There is no estimate of memory or time for this architecture."
    if not found.counted:
        yield "The data is not tokenized yet. After `lm-assets inspect`, the estimate is closer."
    if found.fits is False:
        yield (
            f"Warning: that will not fit in this device's {found.device_memory_gb:,.1f} GB. Try an adapter, "
            "`train.gradient_checkpointing: true`, a lower `data.max_length` or `model.quantize: 4bit`."
        )
