"""How far each build has come, for other processes to read. A build's record goes when it succeeds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lm_assets.errors import first_line
from lm_assets.progress import Log, TrainingStep, step_counts
from lm_assets.store.atomic import write_json
from lm_assets.store.leases import described
from lm_assets.store.runs import saved_step
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import COLLECTING, Store
from lm_assets.store.versioned_json import read_document, stamped


@dataclass(frozen=True)
class Activity:
    recipe: str | None = None
    asset: str | None = None
    step: int | None = None
    """While it runs, the step that it last reported. Afterwards, the step that it carries on from."""
    steps: int | None = None
    line: str = ""
    """The last line of its log, or its error."""
    training: bool = False
    """Whether that line gives the progress of training."""
    ending: str = "was killed"
    running: bool = False
    machine: str | None = None
    """Where it runs, if that is in another project folder."""

    @property
    def progress(self) -> str:
        at = f"step {self.step or 0:,}" + (f" of {self.steps:,}" if self.steps else "")
        if self.running:
            place = f" on {self.machine}" if self.machine else ""
            return f"running{place}, at {at}" if self.step else f"running{place}"
        return f"{self.ending}, and carries on from {at}" if self.step else self.ending


@contextmanager
def reported(store: Store, fingerprint: str, recipe: str, asset: str, log: Log) -> Iterator[Log]:
    """Gives a log that also keeps the record. The caller holds the fingerprint's lock."""
    path = _path(store, fingerprint)
    state = Activity(recipe, asset, steps=(read_document(path) or {}).get("steps"))

    def record(**changes: object) -> None:
        nonlocal state
        state = replace(state, **changes)  # type: ignore[arg-type]
        with suppress(OSError):  # The build itself says so, where the disk is full.
            # Not synced, since each source file has one, and a power cut ends the build anyway.
            write_json(path, stamped(asdict(state)), synced=False)

    def follow(line: str) -> None:
        record(line=str(line), training=isinstance(line, TrainingStep), **step_counts(line))
        log(line)

    record()
    try:
        yield follow
    except Exception as error:
        record(ending="failed", line=first_line(error))
        raise
    except BaseException:
        record(ending="was stopped")
        raise
    path.unlink(missing_ok=True)


def activity(store: Store, fingerprint: str) -> Activity | None:
    """How far the build of a result that is not stored has come. None if none was begun."""
    record, saved = read_document(_path(store, fingerprint)), saved_step(store, fingerprint)
    if isinstance(store, SharedStore) and (holder := store.leases.elsewhere(fingerprint)):
        at = (max(holder.get("step", 0), saved) or None, holder.get("steps"))
        return Activity(
            holder.get("recipe"), holder.get("asset"), *at, running=True, machine=described(holder)
        )
    if not record:
        return Activity(step=saved, ending="was stopped") if saved else None
    state = Activity(**{key: value for key, value in record.items() if key != "format_version"})
    if _is_building(store, fingerprint):
        return replace(state, step=max(state.step or 0, saved) or None, running=True)
    return replace(state, step=saved or None)


def _is_building(store: Store, fingerprint: str) -> bool:
    """The kernel frees the lock of a process that is killed."""
    return (store.root / "drafts" / fingerprint).exists() and store.writable and store.is_locked(fingerprint)


def begun(store: Store) -> list[str]:
    """The fingerprint of each build that has a record, or a lease."""
    leased = store.leases.taken() - {COLLECTING} if isinstance(store, SharedStore) else ()
    return sorted({*store.notes("activity"), *leased})


def forget(store: Store, fingerprint: str) -> None:
    _path(store, fingerprint).unlink(missing_ok=True)


def _path(store: Store, fingerprint: str) -> Path:
    return store.root / "activity" / f"{fingerprint}.json"
