"""Asks Slurm's controller about jobs. Accounting is not used, since a cluster need not have it."""

import os
import subprocess
import threading
import time
from dataclasses import dataclass

from lm_assets.errors import UserError, first_line

_ENDINGS = {
    "COMPLETED": "ended without a result",
    "FAILED": "failed",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was pre-empted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "got a node that did not boot",
}
_FIELDS = ",".join(f"{name}:0|" for name in ("JobArrayID", "State", "NodeList", "RestartCnt", "Reason"))
_SECONDS_TO_ANSWER = 120


class Unreachable(UserError):
    """One of Slurm's commands failed, which says nothing about a job."""


@dataclass(frozen=True)
class Entry:
    """A job, or one task of an array."""

    id: str
    state: str
    nodes: str
    requeues: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDINGS

    def __str__(self) -> str:
        if self.state == "PENDING":
            why = "" if self.reason == "None" else f" ({self.reason})"
            doing = f"{'' if self.requeues == '0' else 'was requeued, and '}is pending{why}"
        elif self.state == "RUNNING":
            doing = f"is running on {self.nodes}"
        else:
            doing = _ENDINGS.get(self.state) or f"is {self.state.lower().replace('_', ' ')}"
        return f"Slurm job {self.id} {doing}"


def slurm(*command: str) -> str:
    # A user's defaults for these commands could hide a job.
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=plain, timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"`{command[0]}` cannot be run ({first_line(error)}).") from None
    if done.returncode:
        raise Unreachable(f"`{command[0]}` failed ({' '.join(done.stderr.split())}).")
    return done.stdout


class Queue:
    """The job or array from one call of sbatch. It is found by name, which is known before that call."""

    def __init__(self, name: str, user: int) -> None:
        self._chosen = [f"--name={name}", f"--user={user}"]
        self._lock, self._asked = threading.Lock(), float("-inf")
        self._entries: dict[int, Entry] = {}

    def entry(self, index: int, max_age: float = 0) -> Entry | None:
        """A task's state, at most `max_age` seconds old. None once Slurm forgets it, soon after its end."""
        oldest = time.monotonic() - max_age
        with self._lock:
            if self._asked < oldest:
                asked, options = time.monotonic(), ["--noheader", "--all", "--array", "--states=all"]
                lines = slurm("squeue", *self._chosen, *options, f"--Format={_FIELDS}").splitlines()
                entries = [Entry(*line.split("|")[:5]) for line in lines]
                # Tasks that were cancelled before they started may share one line.
                by_index = {entry.id.partition("_")[2] or "0": entry for entry in entries}
                self._entries = {int(task): entry for task, entry in by_index.items() if task.isdigit()}
                self._asked = asked
            return self._entries.get(index)

    def cancel(self, index: int | None = None) -> None:
        if index is None:
            slurm("scancel", *self._chosen)
        elif (entry := self.entry(index)) and not entry.ended:
            slurm("scancel", entry.id)
