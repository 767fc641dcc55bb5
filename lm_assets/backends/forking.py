"""Starts workers as forks of a template, so that a build imports torch and transformers only once.

A Dagster run starts the template while the data is built, if a model will have to run; otherwise the first
job does. The last two environments keep theirs: jobs with several processes and harness tasks have their own.
Each job loads its own model, since an earlier job may have changed its copy.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psutil

from lm_assets.backends.worker_process import Process, new_process, python_module
from lm_assets.worker.environment import SET_AFTER_FORK
from lm_assets.worker.template import IDLE

# Apple's system libraries are not safe in a fork.
_CAN_FORK = sys.platform == "linux"
# torch sets this for its own use as it is imported, which happens here when rows with images are tokenized.
_SET_BY_IMPORTS = {"TORCHINDUCTOR_CACHE_DIR"}


class _Template:
    def __init__(self, environment: dict[str, str]) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # If it fails, a new process takes the job and reports the same error.
            self.process = subprocess.Popen(
                python_module("lm_assets.worker.template"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
        weakref.finalize(self, _end, self.process, self.socket)

    @property
    def replaceable(self) -> bool:
        """Whether it was killed or timed out idle. One that failed by itself would fail again."""
        status = self.process.poll() or 0
        return status < 0 or status == IDLE

    def ask(self, request: dict[str, Any], *streams: int) -> int | None:
        """Sends a request, and returns the number that answers it, or None if the template has ended."""
        reading, writing = os.pipe()
        with open(reading, "rb") as answer:
            with open(writing, "wb"), suppress(OSError):
                socket.send_fds(self.socket, [json.dumps(request).encode()], [writing, *streams])
            return int(number) if (number := answer.read()) else None


def _end(template: subprocess.Popen[bytes], requests: socket.socket) -> None:
    requests.close()
    template.kill()
    template.wait()


class _Fork:
    """A `Process` that is the template's child. It outlives a template that is killed."""

    def __init__(self, template: _Template, variables: dict[str, str]) -> None:
        """Raises `psutil.NoSuchProcess` if the template cannot fork."""
        (their_input, to_them), (from_them, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_them, "wb"), os.fdopen(from_them, "rb")
        request = {"folder": os.getcwd(), "variables": variables}
        with open(their_input, "rb"), open(their_output, "wb"):
            if (pid := template.ask(request, their_input, their_output, 2)) is None:
                raise psutil.NoSuchProcess(template.process.pid)
        self._template, self._process, self._waiting = template, psutil.Process(pid), threading.Lock()
        self._status: int | None = None

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait(self) -> int:
        with self._waiting:
            if self._status is None:
                self._status = self._template.ask({"wait": self._process.pid})
            with suppress(psutil.NoSuchProcess):  # Without its template, its status is lost.
                while self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
        return 1 if self._status is None else self._status


@lru_cache(maxsize=2)
def _template_slot(environment: frozenset[tuple[str, str]]) -> list[_Template]:
    """Libraries read variables as they are imported, so each environment has a separate template."""
    return []


def _template(environment: dict[str, str]) -> _Template:
    shared = {name: value for name, value in environment.items() if name not in SET_AFTER_FORK}
    slot = _template_slot(frozenset(item for item in shared.items() if item[0] not in _SET_BY_IMPORTS))
    if not slot or slot[0].replaceable:
        slot[:] = [_Template(shared)]
    return slot[0]


def start_template(environment: dict[str, str]) -> None:
    """Starts the template for an environment, without waiting for its imports."""
    if _CAN_FORK:
        _template(environment)


def fork_process(environment: dict[str, str]) -> Process:
    """Forks a worker from the template, or starts a new process if that is not possible."""
    if _CAN_FORK:
        per_job = {name: value for name, value in environment.items() if name in SET_AFTER_FORK}
        with suppress(psutil.NoSuchProcess):
            return _Fork(_template(environment), per_job)
    return new_process(environment)
