"""What the engine asks of the place where work runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_assets.backends.supervision import Worker, WorkerLost, follow
from lm_assets.data import parallel
from lm_assets.models.hardware.precision import resolve_precision
from lm_assets.progress import Log
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.worker.job import Job, Metrics, Task
from lm_assets.worker.messages import Finished


@dataclass(frozen=True)
class FileWork:
    """The arguments of the function that builds one source file's result."""

    folder: Path
    inputs: list[Result]
    log: Log
    spread: bool
    """Whether there is enough data waiting to be worth more processes."""


FileBuild = Callable[[FileWork], Mapping[str, Any]]
"""Builds one file's result and returns its metrics. It must be picklable."""


@dataclass(frozen=True)
class FileTask:
    label: str
    identity: dict[str, Any]
    build: FileBuild
    inputs: list[Result]
    source_bytes: int
    portable: bool
    """Whether another machine can reach what it reads."""
    waiting_bytes: int
    """The total size of the files that are being built together with it."""

    @property
    def spread(self) -> bool:
        return self.waiting_bytes > parallel.WORTH_PROCESSES


class Backend(ABC):
    """A subclass starts workers and builds files. This class follows, stops and restarts jobs."""

    restarts = 0
    """How often a job whose worker is lost is started again."""
    remote_device: str | None = None
    """`gpu` or `cpu`, where jobs do not run on this machine."""
    shares_files = False
    """Whether its jobs see the project folder."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def start(self, job: Job[Any], processes: int, log: Log) -> AbstractContextManager[list[Worker]]:
        """Gets the job's files to its workers and starts them. Leaving the context ends them all."""

    @abstractmethod
    def build_file(self, task: FileTask, log: Log) -> Result:
        """Builds and publishes one file's result. The caller holds the result's lock."""

    @abstractmethod
    def files_at_once(self, spread: bool) -> int: ...

    def warm_up(self, processes: int) -> None:  # noqa: B027
        """May prepare, without blocking, for a job with this many processes that is likely to follow."""

    def cancel_files(self) -> None:  # noqa: B027
        """Cancels the calls of `build_file` that other threads are in, after an interrupt."""

    def release(self, fingerprint: str) -> None:  # noqa: B027
        """Forgets the job that built a result, once that result is stored."""

    def precision(self, wanted: str) -> str:
        """Resolves `auto` without asking a cluster, since a plan must work while the cluster is down."""
        if wanted == "auto" and self.remote_device == "gpu":
            return "bf16"
        return resolve_precision(wanted)

    def run(self, job: Job[Task[Metrics]], log: Log, processes: int = 1) -> Metrics:
        restarts = self.restarts
        while True:
            try:
                with self.start(job, processes, log) as workers:
                    outcome = follow(workers, log)
            except WorkerLost:
                if (restarts := restarts - 1) < 0:
                    raise
                log("A worker was lost. Starting again from the last checkpoint.")
                continue
            if isinstance(outcome, Finished):
                return outcome.metrics
            log(f"Memory ran out. Starting again in micro-batches of {outcome.micro_batch_tokens:,} tokens.")
            job = replace(job, train=replace(job.train, micro_batch_tokens=outcome.micro_batch_tokens))
