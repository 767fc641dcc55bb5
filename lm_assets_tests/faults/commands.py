"""Starts the Dagster command, cold or warm, follows what it does, and kills it."""

import json
import os
import select
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lm_assets.backends.worker_process import python_module
from lm_assets_tests.backends.processes import workers_of
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import BIN, ROOT

_SILENT_SECONDS = 600


class Commands:
    """One runs at a time, in a project under `scratch`."""

    def __init__(self, scratch):
        self.scratch, self._address = scratch, scratch / "socket"
        paths = os.pathsep.join(map(str, [Path(__file__).with_name("watching"), ROOT]))
        self._environment = os.environ | {"FAULTS_SOCKET": str(self._address), "PYTHONPATH": paths}

    def __enter__(self):
        launcher = python_module("lm_assets_tests.faults.launcher")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._launcher = psutil.Popen(launcher, cwd=self.scratch, env=self._environment, **pipes)
        return self

    def __exit__(self, *_):
        self._launcher.communicate()
        _await_end_of_all_in(self.scratch)

    @contextmanager
    def start(self, folder, asset, cold):
        """Afterwards, every process that it started must end."""
        arguments = [str(BIN / "dagster"), "asset", "materialize", "--select", asset]
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
            (folder / "log").open("a") as log,
        ):
            self._address.unlink(missing_ok=True)
            listener.bind(str(self._address))
            listener.listen()
            if cold:
                options = {"stdout": log, "stderr": log, "start_new_session": True}
                process = subprocess.Popen(arguments, cwd=folder, env=self._environment, **options)
                command, wait = Command(process.pid, listener, list), process.wait
            else:
                print(json.dumps([str(folder), arguments]), file=self._launcher.stdin)
                command = Command(self._answer(), listener, lambda: workers_of(self._launcher))
                wait = self._answer
            try:
                yield command
            except BaseException:
                command.kill(alone=False)
                raise
            finally:
                command.status = wait()
                command.close()
        _await_end_of_all_in(folder)

    def _answer(self):
        return int(self._launcher.stdout.readline())


class Command:
    def __init__(self, pid, listener, shared_workers):
        """`shared_workers` lists those that are outside its process group, since their template is shared."""
        self.pid, self._listener, self._shared_workers = pid, listener, shared_workers
        self._ending, self._held, self.status = os.pidfd_open(pid), None, None

    def next_action(self, deadline=None):
        """Lets the last action happen, and holds the next. None at the deadline, or once it has ended."""
        self._release()
        seconds = _SILENT_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
        ready = select.select([self._listener, self._ending], [], [], seconds)[0]
        assert ready or deadline is not None, "the command hangs"
        if self._listener not in ready:
            return None
        self._held = self._listener.accept()[0]
        return self._held.recv(1 << 16).decode() or self.next_action(deadline)

    def kill(self, alone):
        workers = [] if alone else self._shared_workers()
        with suppress(ProcessLookupError):
            if not alone:
                os.killpg(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._ending, signal.SIGKILL)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def close(self):
        self._release()
        os.close(self._ending)

    def _release(self):
        if self._held:
            self._held.close()


def _await_end_of_all_in(folder):
    """An orphan has lost its parent, but not its working directory."""

    def none_left():
        return all(process.info["cwd"] != str(folder) for process in psutil.process_iter(["cwd"]))

    eventually(none_left, 60, pause=0.2)
