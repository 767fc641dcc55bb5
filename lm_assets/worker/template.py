"""The template: a process that imports what jobs need, once, and forks a worker for each job.

It runs no job and loads no model, since neither a GPU's driver nor OpenMP's threads survive a fork.
Requests come on standard input, an unnamed socket. Each brings a pipe, on which one number is the answer.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lm_assets.models.hardware.precision import has_opened_gpu, may_have_gpu
from lm_assets.worker import main as worker

IDLE = 3
"""Its exit status once it has waited too long for a job. A later job starts another."""

_IDLE_SECONDS = 600
_REQUEST_BYTES = 1 << 16
_M_MMAP_MAX = -4


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _import_libraries()
    if may_have_gpu() and has_opened_gpu():  # A library might, as it is imported.
        os._exit(1)
    parent, running = socket.socket(fileno=0), set[int]()
    while select.select([parent], [], [], None if running else _IDLE_SECONDS)[0]:
        message, (answer, *streams), *_ = socket.recv_fds(parent, _REQUEST_BYTES, 4)
        request = json.loads(message)
        if "wait" in request:
            pid = request["wait"]
            number = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if pid in running else 1
            running.discard(pid)
        elif number := os.fork():
            running.add(number)
        else:
            parent.detach()
            os.close(answer)
            _become_worker(request, streams)
            return worker.main()
        with suppress(BrokenPipeError):  # The parent was interrupted.
            os.write(answer, str(number).encode())
        for descriptor in (answer, *streams):
            os.close(descriptor)
    os._exit(IDLE)


def _end_with_parent() -> None:
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    os._exit(1)


def _import_libraries() -> None:
    worker.silence_libraries()
    gc.disable()  # Imports leave little to collect, and searching for it takes a quarter of their time.
    import_module("lm_assets.worker.tasks.dispatch")
    # peft imports it, if it is installed, for any adapter. Where there is a GPU, its import opens that.
    if find_spec("bitsandbytes") and not may_have_gpu():
        with import_module("lm_assets.models.loading").offline():
            import_module("bitsandbytes")
    gc.freeze()  # A worker's collections would otherwise copy every page that it shares with the template.
    gc.enable()


def _become_worker(request: dict[str, Any], streams: list[int]) -> None:
    """Gives a fork the streams, folder, variables and random state that a new process would have."""
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.update(request["variables"])
    # glibc reads its variables only as a process starts.
    if (most := request["variables"].get("MALLOC_MMAP_MAX_", "")).isdecimal():
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, int(most))
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


if __name__ == "__main__":
    main()
