"""This side of the tool host and of its sessions."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools.processes import ProcessLost, kill_descendants, kill_group
from lm_assets.agents.tools.session import INTERRUPT

GRACE_SECONDS = 5.0
"""How long a session gets to obey an interrupt or to close, before it is killed."""


class SessionConnection:
    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection, self._pid = connection, int(_receive(connection, seconds))

    def ask(self, method: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        """The outcome of a method of `Session`. Raises `ProcessLost`, having killed what is left of it."""
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            if not self._connection.poll(seconds):
                os.kill(self._pid, INTERRUPT)
                if not self._connection.poll(GRACE_SECONDS):
                    raise TimeoutError
            return json.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            if hung := isinstance(error, TimeoutError):
                kill_descendants(self._pid)
            self._kill()
            raise ProcessLost(f"took more than {seconds:g} s" if hung else "ended its process") from None

    def close(self) -> None:
        with suppress(ProcessLost):
            self.ask("close", GRACE_SECONDS)
            self._kill()

    def _kill(self) -> None:
        if not self._connection.closed:
            kill_group(self._pid)
            self._connection.close()


class HostConnection:
    """Any thread may start a session. The host is started when it is first needed, or needed again."""

    def __init__(self, spec: AgentSpec) -> None:
        self._spec, self._lock, self._closed = spec, threading.Lock(), False
        self._preload = sys.platform == "linux"  # Apple's system libraries are not safe in a fork.
        self._process: subprocess.Popen[bytes] | None = None

    def session(self, seconds: float) -> SessionConnection:
        """Raises `ProcessLost`."""
        ours, theirs = Pipe()
        with self._lock, theirs, suppress(OSError):  # If the host has just died, the session never answers.
            if self._closed:
                raise ProcessLost("was stopped")
            if not self._process or self._process.poll() is not None:
                self._start(seconds)
            send_handle(self._connection, theirs.fileno(), 0)
        return SessionConnection(ours, seconds)

    def close(self) -> None:
        """Ends every session, so that any thread which waits for one goes on."""
        self._closed = True
        if process := self._process:
            psutil.wait_procs(kill_descendants(process.pid), GRACE_SECONDS)
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            process.kill()
            process.wait()

    def _start(self, seconds: float) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # In a session of its own, it outlives a kill of this process's group, and so can clean up.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lm_assets.agents.tools.host"],
                stdin=theirs.fileno(),
                stdout=2,
                start_new_session=True,
            )
        start = [self._spec.to_json(), self._spec.folder, self._preload]
        self._connection.send_bytes(json.dumps(start).encode())
        if not json.loads(_receive(self._connection, seconds)):
            self._connection.close()
            self._process.wait()
            self._preload = False
            self._start(seconds)


def _receive(connection: Connection, seconds: float) -> bytes:
    try:
        if connection.poll(seconds):
            return connection.recv_bytes()
    except (EOFError, OSError):
        raise ProcessLost("ended its process") from None
    raise ProcessLost(f"took more than {seconds:g} s")
