"""One worker process, which ends when the process that started it does."""

import base64
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import psutil

from lm_assets.worker.environment import FULL_TRAINING, WORKER
from lm_assets.worker.job import HarnessTask, Job, TrainTask
from lm_assets.worker.messages import Exited, Message, decode


class Process(Protocol):
    """The part of `subprocess.Popen` that a worker needs."""

    stdin: Any
    stdout: Any

    def kill(self) -> None: ...

    def wait(self) -> int: ...


def python_module(name: str) -> list[str]:
    # -P keeps a project's files, such as a `tokenizers.py`, from standing in for a library.
    return [sys.executable, "-P", "-m", name]


def new_process(environment: dict[str, str]) -> Process:
    command = python_module("lm_assets.worker.main")
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def worker_environment(job: Job[Any] | None, settings: dict[str, str], address: str) -> dict[str, str]:
    """The variables of a worker that the others reach at `address`. With no job, those of a typical one."""
    task = job.task if job else None
    environment = WORKER | (FULL_TRAINING if job and isinstance(task, TrainTask) and not job.adapter else {})
    for name, addresses in psutil.net_if_addrs().items():
        if any(interface.address == address for interface in addresses):
            environment["GLOO_SOCKET_IFNAME"] = name
    if not isinstance(task, HarnessTask):  # The others need no network, but bitsandbytes looks online.
        environment["HF_HUB_OFFLINE"] = "1"
    environment |= {key: value for key, value in os.environ.items() if key != "LOCAL_RANK"}
    return environment | settings | {"MASTER_ADDR": address}


class WorkerProcess:
    def __init__(
        self,
        job: Job[Any],
        settings: dict[str, str],
        address: str,
        start: Callable[[dict[str, str]], Process] = new_process,
    ) -> None:
        self.process = start(worker_environment(job, settings, address))
        self._tell(base64.b64encode(pickle.dumps(job)) + b"\n")

    def messages(self) -> Iterator[Message]:
        for line in self.process.stdout:
            with suppress(ValueError):  # A killed worker's last line may be cut short.
                yield decode(line)
        yield Exited(self.process.wait())

    def ask_to_stop(self) -> None:
        self._tell(b"\n")

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()

    def _tell(self, message: bytes) -> None:
        with suppress(OSError):  # It has ended, which its messages will say.
            self.process.stdin.write(message)
            self.process.stdin.flush()


def group_settings(
    process_rank: int, world_size: int, local_rank: int, local_size: int, rendezvous: str
) -> dict[str, str]:
    """The environment that places a worker in its process group."""
    places = {"RANK": process_rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
    shared = places | {"LM_ASSETS_RENDEZVOUS": rendezvous} if world_size > 1 else {}
    return {key: str(value) for key, value in ({"WORLD_SIZE": world_size} | shared).items()}
