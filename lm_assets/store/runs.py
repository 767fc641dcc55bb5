"""Training runs: the record of each, and those that have checkpoints and no result yet."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lm_assets.errors import UserError
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import stamped


@dataclass(frozen=True)
class UnfinishedRun:
    fingerprint: str
    step: int
    days: float
    """Since its last checkpoint."""
    record: dict[str, Any] | None


def run_record(store: Store, fingerprint: str) -> dict[str, Any] | None:
    """All that is needed to finish a run or to export its model. It goes when `gc` removes the run."""
    return store.note(f"runs/{fingerprint}/record")


def required_record(store: Store, fingerprint: str) -> dict[str, Any]:
    if not (record := run_record(store, fingerprint)):
        raise UserError(
            f"{fingerprint[:12]} was begun before runs kept a record, and the store alone does not say how. "
            "Put its recipe back, with the files that it names besides its data, and run this again."
        )
    return record


def save_record(store: Store, record: dict[str, Any]) -> None:
    fingerprint = record["identity"]["fingerprint"]
    if run_record(store, fingerprint) != stamped(json.loads(json.dumps(record))):
        store.set_note(f"runs/{fingerprint}/record", record, replace=True)


def known_runs(store: Store, asset: str) -> list[dict[str, Any]]:
    """The identity of each run, finished or stopped, as its manifest starts."""
    runs = sorted(store.runs() | {run for _, run in store.stored(asset)})
    identities = (
        (run_record(store, run) or {}).get("identity") or store.manifest(asset, run) for run in runs
    )
    return [identity for identity in identities if identity and identity["asset"] == asset]


def saved_step(store: Store, fingerprint: str) -> int:
    """The step of a run's newest checkpoint, or 0."""
    return max((step for _, step, _ in _saves(store, fingerprint)), default=0)


def saved_runs(store: Store) -> set[str]:
    """The runs that have a checkpoint."""
    return {run for run, _, _ in _saves(store)}


def unfinished_runs(store: Store, models: list[str]) -> list[UnfinishedRun]:
    """`models` are the assets that a run can end in."""
    newest = {fingerprint: (step, saved) for fingerprint, step, saved in sorted(_saves(store))}
    return [
        UnfinishedRun(fingerprint, step, (time.time() - saved) / 86400, run_record(store, fingerprint))
        for fingerprint, (step, saved) in newest.items()
        if not any(store.find(asset, fingerprint) for asset in models)
    ]


def _saves(store: Store, run: str = "") -> Iterator[tuple[str, int, float]]:
    """The run, step and time of each checkpoint, of one run or of all."""
    for path in store.root.glob(f"runs/{run or '*'}/checkpoints/step-" + "[0-9]" * 8):
        with suppress(FileNotFoundError):  # A running job has just dropped it.
            yield path.parts[-3], int(path.name.removeprefix("step-")), path.stat().st_mtime
    for key, entry in store.remote.listing(f"runs/{run}").items() if isinstance(store, SharedStore) else ():
        if match := re.fullmatch(r"/?(\w+)/checkpoints/(?:lease-\d+/)?step-(\d+)/.+", f"{run}/{key}"):
            changed = entry.get("LastModified")
            yield (
                match[1],
                int(match[2]),
                changed.timestamp() if isinstance(changed, datetime) else time.time(),
            )
