"""Runs work on this machine, in other processes, so that its memory is returned and a crash ends only it."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lm_assets.backends.backend import Backend, FileBuild, FileTask, FileWork
from lm_assets.backends.forking import fork_process, start_template
from lm_assets.backends.supervision import Worker
from lm_assets.backends.worker_process import WorkerProcess, group_settings, worker_environment
from lm_assets.data import parallel
from lm_assets.progress import Log
from lm_assets.store.result import Result
from lm_assets.worker.job import Job

_ADDRESS = "127.0.0.1"
# A file that one process of the pool builds reports no progress, and Ctrl-C waits for it.
_MOST_UNDIVIDED_BYTES = 32_000_000


class LocalBackend(Backend):
    shares_files = True

    @contextmanager
    def start(self, job: Job[Any], processes: int, log: Log) -> Iterator[list[Worker]]:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
            workers: list[Worker] = []
            for rank in range(processes):
                # A rendezvous through a file opens no port to the network.
                settings = group_settings(rank, processes, rank, processes, f"file://{scratch}/rendezvous")
                worker = WorkerProcess(job, settings | _threads(processes), _ADDRESS, fork_process)
                workers.append(worker)
                started.callback(worker.end)
            yield workers

    def warm_up(self, processes: int) -> None:
        start_template(worker_environment(None, _threads(processes), _ADDRESS))

    def files_at_once(self, spread: bool) -> int:
        """With twice the threads, the processes have work while results are hashed and published."""
        return parallel.cores() * (1 + spread)

    def build_file(self, task: FileTask, log: Log) -> Result:
        def build(folder: Path) -> Mapping[str, Any]:
            if not task.spread or not _is_small(task) or parallel.cores() == 1:
                return task.build(FileWork(folder, task.inputs, log, task.spread))
            # One process of the pool builds all of a small file, so its rows never cross between processes.
            inputs = [Result(result.path, result.manifest) for result in task.inputs]
            metrics, lines = parallel.processes().submit(_build_in_pool, task.build, folder, inputs).result()
            for line in lines:
                log(line)
            return metrics

        return self.store.build(task.identity, build)


def _is_small(task: FileTask) -> bool:
    """Whether a file is small, or one of so many that no core will wait long for the last."""
    share = min(task.waiting_bytes / (8 * parallel.cores()), _MOST_UNDIVIDED_BYTES)
    return task.source_bytes <= max(parallel.WORTH_PROCESSES, share)


def _threads(processes: int) -> dict[str, str]:
    each = os.environ.get("OMP_NUM_THREADS", str(max(1, parallel.cores() // processes)))
    return {"OMP_NUM_THREADS": each} if processes > 1 else {}


def _build_in_pool(build: FileBuild, folder: Path, inputs: list[Result]) -> tuple[Any, list[str]]:
    lines: list[str] = []
    return build(FileWork(folder, inputs, lines.append, False)), lines
