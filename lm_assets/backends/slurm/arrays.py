"""Gathers the files that a build's threads ask for into job arrays."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from lm_assets.backends.backend import FileTask
from lm_assets.backends.slurm.message_file import poll_interval
from lm_assets.backends.slurm.options import array_options
from lm_assets.backends.slurm.queue import Queue, Unreachable
from lm_assets.backends.slurm.sbatch import LONGEST_PAUSE, NO_ROOM, JobRefused, QueueFull, new_name, submitter
from lm_assets.backends.slurm.submission import Submission
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.settings import Slurm
from lm_assets.store.store import Store

LONGEST_ARRAY = 256
_GATHERING_SECONDS = 1


class Arrays:
    """Submits one array at a time, so that its files' next stages are submitted together too.

    A cluster limits an array's length and a user's jobs, and only its accounting could say how far. So an
    array that is refused is halved, and the rest of its files wait for the next.
    """

    def __init__(self, store: Store, cluster: Slurm) -> None:
        self.store, self.cluster = store, cluster
        self._changed = threading.Condition()
        self._waiting: list[tuple[Submission, FileTask, Future[None]]] = []
        self._queues: dict[str, Queue] = {}
        self._in_flight, self._last_change, self._cancelled = 0, 0.0, False
        self._longest = LONGEST_ARRAY
        self._full_since: float | None = None

    @contextmanager
    def submitted(self, submission: Submission, task: FileTask, log: Log) -> Iterator[Callable[[], None]]:
        """Adds a file to the next array, unless it has a job. Gives a function that raises on a cancel."""
        with self._changed:
            self._share_queue(submission)
        if submission.is_active_or_finished():
            with self._changed:
                self._in_flight += 1
        else:
            self._join(submission, task, log)
        try:
            yield self._check_cancelled
        finally:
            with self._changed:
                self._in_flight, self._last_change = self._in_flight - 1, time.monotonic()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            for queue in self._queues.values():
                with suppress(Unreachable):
                    queue.cancel()

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise UserError("The build was cancelled.")

    def _share_queue(self, submission: Submission) -> None:
        if submission.record:
            submission.queue = self._queues.setdefault(submission.record["name"], submission.queue)

    def _join(self, submission: Submission, task: FileTask, log: Log) -> None:
        sent: Future[None] = Future()
        with self._changed:
            self._waiting.append((submission, task, sent))
            self._last_change = time.monotonic()
            while not sent.done():
                self._check_cancelled()
                if self._in_flight or time.monotonic() - self._last_change < _GATHERING_SECONDS:
                    self._changed.wait(_GATHERING_SECONDS / 4)
                    continue
                try:
                    self._submit_next(log)
                except Exception as error:
                    gathered, self._waiting = self._waiting, []
                    for *_, waiter in gathered:
                        waiter.set_exception(error)
        sent.result()

    def _submit_next(self, log: Log) -> None:
        """Submits as many of the waiting files as the cluster takes, or puts that off if it takes none."""
        count = min(len(self._waiting), self._longest)
        while True:
            try:
                self._submit([entry[:2] for entry in self._waiting[:count]], log)
                break
            except JobRefused as refusal:
                for submission, *_ in self._waiting[:count]:
                    self._queues.pop(submission.record.get("name", ""), None)
                    submission.remove()
                if count == 1 and isinstance(refusal, QueueFull):
                    return self._wait_for_room(log)
                if count == 1:
                    raise
                count = self._longest = (count + 1) // 2
        gathered, self._waiting = self._waiting[:count], self._waiting[count:]
        # The limit may have been met only because other jobs were in the queue.
        self._longest, self._full_since = min(2 * self._longest, LONGEST_ARRAY), None
        self._in_flight += count
        for *_, waiter in gathered:
            waiter.set_result(None)

    def _wait_for_room(self, log: Log) -> None:
        if self._full_since is None:
            self._full_since = time.monotonic()
            log(NO_ROOM)
        self._last_change = time.monotonic() + poll_interval(self._full_since, LONGEST_PAUSE)

    def _submit(self, files: list[tuple[Submission, FileTask]], log: Log) -> None:
        fingerprints = [submission.fingerprint for submission, _ in files]
        submit, name = submitter(self.store, self.cluster), new_name(fingerprints[0])
        for index, (submission, task) in enumerate(files):
            submission.prepare(name, index, task, [need.fingerprint for need in task.inputs])
            self._share_queue(submission)
        array = submit(name, array_options(self.cluster, len(files)), fingerprints)
        for index, (submission, _) in enumerate(files):
            submission.note(id=f"{array}_{index}")
        log(f"Submitted Slurm job array {array}, for {len(files):,} {'files' if files[1:] else 'file'}.")
