"""Gathers the files that a build's threads ask for into job arrays."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from lm_assets.backends.backend import FileTask
from lm_assets.backends.slurm.options import array_options
from lm_assets.backends.slurm.queue import Queue, Unreachable
from lm_assets.backends.slurm.sbatch import new_name, submitter
from lm_assets.backends.slurm.submission import Submission
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.settings import Slurm
from lm_assets.store.store import Store

LONGEST_ARRAY = 256
_GATHERING_SECONDS = 1


class Arrays:
    """Submits one array at a time, so that its files' next stages are submitted together too."""

    def __init__(self, store: Store, cluster: Slurm) -> None:
        self.store, self.cluster = store, cluster
        self._changed = threading.Condition()
        self._waiting: list[tuple[Submission, FileTask, Future[None]]] = []
        self._queues: dict[str, Queue] = {}
        self._in_flight, self._last_change, self._cancelled = 0, 0.0, False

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
                gathered, self._waiting = self._waiting, []
                try:
                    self._submit([entry[:2] for entry in gathered], log)
                except Exception as error:
                    for *_, waiter in gathered:
                        waiter.set_exception(error)
                else:
                    self._in_flight += len(gathered)
                    for *_, waiter in gathered:
                        waiter.set_result(None)
        sent.result()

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
