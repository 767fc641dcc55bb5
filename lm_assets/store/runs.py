"""Training runs that have checkpoints and no result yet."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import read_document, write_document

_RECORD = "run.json"


@dataclass(frozen=True)
class UnfinishedRun:
    fingerprint: str
    step: int
    days: float
    """Since its last checkpoint."""
    record: dict[str, Any] | None
    """Its `recipe` and `inputs`. Only the folder that started it has these; the first release had none."""


def record_run(store: Store, fingerprint: str, record: dict[str, Any]) -> None:
    write_document(store.run_folder(fingerprint) / _RECORD, record)


def saved_step(store: Store, fingerprint: str) -> int:
    """Of a run's newest checkpoint, or 0."""
    return max((step for _, step, _ in _saves(store, fingerprint)), default=0)


def unfinished_runs(store: Store, models: list[str]) -> list[UnfinishedRun]:
    """`models` are the assets that a run can end in."""
    newest = {fingerprint: (step, saved) for fingerprint, step, saved in sorted(_saves(store))}
    return [
        UnfinishedRun(
            fingerprint,
            step,
            (time.time() - saved) / 86400,
            read_document(store.run_folder(fingerprint) / _RECORD),
        )
        for fingerprint, (step, saved) in newest.items()
        if not any(store.find(asset, fingerprint) for asset in models)
    ]


def _saves(store: Store, run: str = "") -> Iterator[tuple[str, int, float]]:
    """The run, step and time of each checkpoint, of one run or of all."""
    for path in store.root.glob(f"runs/{run or '*'}/checkpoints/step-" + "[0-9]" * 8):
        with suppress(FileNotFoundError):  # A running job has just dropped it.
            yield path.parts[-3], int(path.name.removeprefix("step-")), path.stat().st_mtime
    for key, entry in store.remote.listing(f"runs/{run}").items() if isinstance(store, SharedStore) else ():
        if found := re.fullmatch(r"/?(\w+)/checkpoints/(?:lease-\d+/)?step-(\d+)/.+", f"{run}/{key}"):
            changed = entry.get("LastModified")
            yield (
                found[1],
                int(found[2]),
                changed.timestamp() if isinstance(changed, datetime) else time.time(),
            )
