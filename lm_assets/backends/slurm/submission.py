"""The folder through which a command and its batch job talk, and from which a later command finds the job."""

import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from lm_assets.backends.backend import FileTask
from lm_assets.backends.slurm.message_file import MessageFile
from lm_assets.backends.slurm.queue import Entry, Queue, Unreachable
from lm_assets.store.atomic import remove_folder
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import read_document, write_document
from lm_assets.worker.job import Job
from lm_assets.worker.messages import Finished, LogLine, Message

_FOLDER, _RECORD = "slurm", "submission.json"


@dataclass(frozen=True)
class ModelWork:
    job: Job[Any]
    processes: int
    save_seconds: int


def log_folder(store: Store) -> Path:
    """Holds the batch scripts, and what each job printed."""
    return store.root / _FOLDER


def submitting_lock(store: Store) -> Path:
    """sbatch holds it, since it can outlive the command that called it."""
    return log_folder(store) / ".submitting"


def wait_for_sbatch(store: Store) -> None:
    with FileLock(submitting_lock(store)):
        pass


def submissions(store: Store) -> Iterator["Submission"]:
    for record in sorted(store.root.glob(f"runs/[!.]*/{_FOLDER}/{_RECORD}")):
        if (submission := Submission(store, record.parts[-3])).record:
            yield submission


class Submission:
    """The job that builds one result. Its last message is the outcome, once it has one."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store, self.fingerprint = store, fingerprint
        self.folder = store.run_folder(fingerprint) / _FOLDER
        self.output = self.folder / "output"
        self.record: dict[str, Any] = read_document(self.folder / _RECORD) or {}
        """The job's `name` and `user`, its `index` in an array, what it `needs`, and later its `id`."""

    def prepare(self, name: str, index: int, work: ModelWork | FileTask, needs: list[str]) -> None:
        """Writes the job's work and record. Call it before sbatch, so that any command can find the job."""
        import cloudpickle

        self.remove()
        self.folder.mkdir(parents=True)
        (self.folder / "work.pickle").write_bytes(cloudpickle.dumps(work))
        self.messages().path.touch()
        self.note(name=name, user=os.getuid(), index=index, needs=needs)

    def note(self, **facts: Any) -> None:
        self.record |= facts
        write_document(self.folder / _RECORD, self.record)

    def work(self) -> Any:
        return pickle.loads((self.folder / "work.pickle").read_bytes())

    def messages(self) -> MessageFile:
        return MessageFile(self.folder / "messages.jsonl")

    def outcome(self) -> Message | None:
        messages = self.messages().read_new()
        return next((message for message in messages if not isinstance(message, LogLine)), None)

    @cached_property
    def queue(self) -> Queue:
        return Queue(self.record["name"], self.record["user"])

    def entry(self, max_age: float = 0) -> Entry | None:
        return self.queue.entry(self.record["index"], max_age)

    @property
    def label(self) -> str:
        return f"Slurm job {self.record.get('id') or self.record['name']}"

    @property
    def log_file(self) -> Path:
        return log_folder(self.store) / f"{self.record.get('id')}_0_log.out"

    def is_active_or_finished(self) -> bool:
        """Whether its job has finished, or still may. Raises `Unreachable`."""
        if not self.record:
            return False
        if not self.outcome():
            if "id" not in self.record:
                wait_for_sbatch(self.store)
            if (entry := self.entry()) and not entry.ended:
                self.note(id=entry.id)
                return True
        return isinstance(self.outcome(), Finished)

    def collect(self, folder: Path) -> None:
        """Links the job's output into `folder`. It stays here too, in case the command is killed."""
        shutil.copytree(self.output, folder, copy_function=_link, dirs_exist_ok=True)

    def withdraw(self) -> None:
        """Cancels its job, if need be, and forgets it."""
        with suppress(Unreachable, FileNotFoundError):  # Another command may be doing the same.
            if not self.outcome():
                self.queue.cancel(self.record["index"])
            self.remove()

    def remove(self) -> None:
        remove_folder(self.folder)
        self.record = {}
        vars(self).pop("queue", None)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
