"""Inside a batch job: starts its workers with srun, as one task each."""

import os
import pickle
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lm_assets.backends.local import LocalBackend
from lm_assets.backends.slurm.message_file import MessageFile, poll_interval
from lm_assets.backends.slurm.queue import slurm
from lm_assets.backends.slurm.task import JOB, TERMINATED
from lm_assets.backends.supervision import Worker
from lm_assets.backends.worker_process import python_module
from lm_assets.progress import Log
from lm_assets.worker.job import Job
from lm_assets.worker.messages import Exited, Message


class _Task:
    def __init__(self, srun: Any, path: Path) -> None:
        self.srun, self.file = srun, MessageFile(path)

    def messages(self) -> Iterator[Message]:
        started, status = time.monotonic(), None
        while status is None:
            time.sleep(poll_interval(started, 1))
            status = self.srun.poll()
            with suppress(FileNotFoundError):  # The job is over, and has cleared up.
                for message in self.file.read_new():
                    if message == TERMINATED:  # A pre-emption's grace time is announced to the tasks alone.
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                        continue
                    yield message
                    if isinstance(message, Exited):
                        return
        yield Exited(128 - status if status > 128 else status)  # As a shell does, srun adds 128 to a signal.

    def ask_to_stop(self) -> None:
        with suppress(OSError):  # It has ended, which its messages will say.
            self.srun.stdin.write(b"\n")


class Allocation(LocalBackend):
    @contextmanager
    def start(self, job: Job[Any], processes: int, log: Log) -> Iterator[list[Worker]]:
        with tempfile.TemporaryDirectory(dir=job.output.parent, ignore_cleanup_errors=True) as scratch:
            Path(scratch, JOB).write_bytes(pickle.dumps(job))
            files = [Path(scratch, str(process_rank)) for process_rank in range(processes)]
            for path in files:  # NFS would go on hiding a file that was looked for too soon.
                path.touch()
            options = ["--export=ALL", "--mpi=none", "--distribution=block", "--input=all"]
            options += [f"--ntasks={processes}", "--kill-on-bad-exit=1", "--wait=0"]
            if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
                options.append(f"--cpus-per-task={cpus}")
            task = [*python_module("lm_assets.backends.slurm.task"), scratch, *_rendezvous()]
            srun = subprocess.Popen(["srun", *options, *task], stdin=subprocess.PIPE, bufsize=0)
            try:
                yield [_Task(srun, path) for path in files]
            finally:
                with suppress(subprocess.TimeoutExpired):  # It reports tasks that it has to kill as errors.
                    srun.wait(2)
                srun.terminate()
                srun.wait()


def _rendezvous() -> tuple[str, str]:
    """An address and a free port of this node, which also gets the first task."""
    address = "127.0.0.1"
    if os.environ["SLURM_JOB_NUM_NODES"] != "1":
        node = os.environ["SLURMD_NODENAME"]
        known = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
        address = socket.gethostbyname(known[1] if known else node)
    with socket.create_server((address, 0)) as probe:
        return address, str(probe.getsockname()[1])
