"""One worker process, which ends when the process that started it does."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import psutil

from lm_assets.training.environment import FULL_TRAINING, WORKER
from lm_assets.training.job import Job


class WorkerProcess:
    def __init__(self, job: Job, settings: dict[str, str], address: str) -> None:
        """The other ranks reach it at `address`."""
        environment = WORKER | (FULL_TRAINING if job.task == "train" and not job.adapter else {})
        for name, addresses in psutil.net_if_addrs().items():
            if any(own.address == address for own in addresses):
                environment["GLOO_SOCKET_IFNAME"] = name
        if job.task != "harness":  # All that the others need is on disk, but bitsandbytes looks online.
            environment["HF_HUB_OFFLINE"] = "1"
        environment |= {key: value for key, value in os.environ.items() if key != "LOCAL_RANK"}
        environment |= settings | {"MASTER_ADDR": address}
        # -P keeps a project's own files, such as a `tokenizers.py`, from standing in for a library.
        command = [sys.executable, "-P", "-m", "lm_assets.training.worker"]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        self._tell(json.dumps(asdict(job)).encode() + b"\n")

    def messages(self) -> Iterator[dict[str, Any]]:
        for line in self.process.stdout:
            with suppress(ValueError):  # A killed worker's last line may be cut short.
                yield json.loads(line)
        yield {"exit": self.process.wait()}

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
