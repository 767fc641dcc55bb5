"""Follows a job's workers: passes on their log, stops them when asked, and says why one failed."""

import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from lm_assets.errors import UserError
from lm_assets.progress import Log, SavedOnStop
from lm_assets.worker.messages import Crashed, Exited, Finished, LogLine, Message, OutOfMemory, Refused

RESUME = "The same command carries on from the last checkpoint."
# When a worker dies, the others crash too. Its exit is the cause to report, and may arrive a moment later.
_SECONDS_FOR_CAUSE = 2
GRACE = "LM_ASSETS_GRACE_SECONDS"


class Worker(Protocol):
    def messages(self) -> Iterator[Message]:
        """Ends with `Exited`."""

    def ask_to_stop(self) -> None: ...


class WorkerLost(UserError):
    """A worker ended without an outcome, as when its machine is taken away."""


class _Inbox:
    """Every worker's messages, each with its process rank."""

    def __init__(self, workers: list[Worker]) -> None:
        self.queue: queue.Queue[tuple[int, Message]] = queue.Queue()
        for sender, worker in enumerate(workers):
            threading.Thread(target=self._listen, args=(sender, worker), daemon=True).start()

    def within(self, seconds: float) -> Iterator[tuple[int, Message]]:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while True:
                yield self.queue.get(timeout=max(deadline - time.monotonic(), 0))

    def _listen(self, sender: int, worker: Worker) -> None:
        for message in worker.messages():
            self.queue.put((sender, message))


def follow(workers: list[Worker], log: Log) -> Finished | OutOfMemory:
    inbox = _Inbox(workers)
    finished: dict[int, Finished] = {}
    try:
        while len(finished) < len(workers):
            sender, message = inbox.queue.get()
            if isinstance(message, LogLine):
                log(message.line())
            elif isinstance(message, Finished):
                finished[sender] = message
            elif sender not in finished:
                break
        else:
            return finished[0]
    except BaseException:  # Ctrl-C, SIGTERM or a cancel. A second one ends the wait.
        _stop(workers, set(range(len(workers))) - finished.keys(), inbox, log)
        raise

    match _first_cause(sender, message, inbox) if len(workers) > 1 else message:
        case OutOfMemory() as smaller:
            return smaller
        case Refused() as refusal:
            raise refusal.error()
        case Crashed(traceback):
            raise UserError(f"{traceback}A worker failed with the error above. {RESUME}")
        case Exited(status) if status < 0:
            raise WorkerLost(
                f"A worker was killed by signal {-status}; if memory ran out, "
                f"set a lower `train.memory_gb`. {RESUME}"
            )
        case Exited(status):
            raise WorkerLost(f"A worker ended with status {status}. {RESUME}")
    raise AssertionError(message)


def grace_seconds() -> float:
    """How long a job that was asked to stop is waited for."""
    return float(os.environ.get(GRACE, 60))


def _stop(workers: list[Worker], running: set[int], inbox: _Inbox, log: Log) -> None:
    for worker in workers:
        worker.ask_to_stop()
    for sender, message in inbox.within(grace_seconds()):
        if isinstance(message, Refused) and sender == 0:
            log(SavedOnStop(message.saved_at, message.text) if message.saved_at else message.text)
        if not isinstance(message, LogLine) and not (running := running - {sender}):
            return


def _first_cause(sender: int, message: Message, inbox: _Inbox) -> Message:
    crashed = {sender}
    for other, later in inbox.within(_SECONDS_FOR_CAUSE) if isinstance(message, Crashed) else ():
        if isinstance(later, Crashed | Finished):
            crashed.add(other)
        elif not isinstance(later, LogLine) and other not in crashed:
            return later
    return message
