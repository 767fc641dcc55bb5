"""`lm-assets plan`."""

from json import dumps
from pathlib import Path

from lm_assets.progress import printable
from lm_assets.stages.graph import Graph
from lm_assets.stages.plan import plan
from lm_assets.store.shared import open_store

_FILES_LISTED = 20


def run(recipe: str, json: bool, estimate: bool = False) -> None:
    entries = plan(Graph(open_store(Path.cwd()), recipe))
    if json:
        print(dumps(entries, indent=2))
        return
    reused = [entry for entry in entries if entry["partition"] and entry["action"] == "reuse"]
    brief = len(reused) > _FILES_LISTED
    shown = [entry for entry in entries if not (brief and entry["partition"] and entry["action"] == "reuse")]
    labels = [entry["asset"] + (f"[{entry['partition']}]" if entry["partition"] else "") for entry in shown]
    width = max(map(len, labels))
    for entry, label in zip(shown, labels, strict=True):
        print(printable(f"{entry['action']}  {label:<{width}}  {entry['reason']}"))
    if brief:
        print(f"reuse  {len(reused):,} partitions")
