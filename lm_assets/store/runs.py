"""Training runs that have checkpoints and no result yet."""

import time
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


def unfinished_runs(store: Store, models: list[str]) -> list[UnfinishedRun]:
    """`models` are the assets that a run can end in."""
    saves = []
    for path in store.root.glob("runs/*/checkpoints/step-" + "[0-9]" * 8):
        with suppress(FileNotFoundError):  # A running job has just dropped it.
            saves.append((path.parts[-3], path.name, path.stat().st_mtime))
    for key, entry in store.remote.listing("runs").items() if isinstance(store, SharedStore) else ():
        if len(parts := key.split("/")) == 4 and parts[1] == "checkpoints":
            changed = entry.get("LastModified")
            saves.append(
                (parts[0], parts[2], changed.timestamp() if isinstance(changed, datetime) else time.time())
            )
    newest = {fingerprint: (name, saved) for fingerprint, name, saved in sorted(saves)}
    return [
        UnfinishedRun(
            fingerprint,
            int(name.removeprefix("step-")),
            (time.time() - saved) / 86400,
            read_document(store.run_folder(fingerprint) / _RECORD),
        )
        for fingerprint, (name, saved) in newest.items()
        if not any(store.find(asset, fingerprint) for asset in models)
    ]
