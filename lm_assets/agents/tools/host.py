"""The tool host: a process that imports the user's files once, and forks a session for each rollout.

A thread could not be stopped when a tool hangs, and a tool that crashed would take the run with it.
Requests come on standard input, an unnamed socket. When that closes, the host ends all that it started.
"""

import ctypes
import gc
import json
import os
import select
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools.processes import kill_descendants
from lm_assets.agents.tools.session import Session, load_code
from lm_assets.errors import UserError

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # A daemon that a tool starts then stays among its descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    threading.Thread(target=_end_with_parent, args=(parent.fileno(),), daemon=True).start()
    with suppress(EOFError, OSError):
        values, folder, preload = json.loads(parent.recv_bytes())
        spec = AgentSpec.from_json(values, folder)
        with suppress(OSError):
            os.chdir(folder)
        parent.send_bytes(json.dumps(not preload or _preload(spec)).encode())
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Sessions are never waited for.
        while True:
            descriptor = recv_handle(parent)
            if not os.fork():
                parent.close()
                _become_session(spec, descriptor)
            os.close(descriptor)
    _end()


def _preload(spec: AgentSpec) -> bool:
    """Imports what the sessions need. False if each must import it itself."""
    before = _unforkable()
    with suppress(UserError):  # The first session reports it.
        load_code(spec)
    with suppress(ImportError):
        if spec.servers:
            import_module("lm_assets.agents.tools.mcp_client")
    gc.freeze()  # A session's collections would otherwise copy every page that it shares with the host.
    return _unforkable() == before


def _unforkable() -> tuple[int, int, bool]:
    """Forks would share a socket, and would lose a thread or a GPU. tqdm's thread is not missed."""
    threads = sum(type(thread).__name__ != "TMonitor" for thread in threading.enumerate())
    uses_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return len(psutil.Process().net_connections("all")), threads, uses_gpu


def _become_session(spec: AgentSpec, descriptor: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and would be waited for.
        Session(spec).serve(Connection(descriptor))
    finally:
        os._exit(0)


def _end_with_parent(descriptor: int) -> None:
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    _end()


def _end() -> NoReturn:
    for _ in range(3):  # A process may start another just before it is killed.
        kill_descendants(os.getpid())
    os._exit(0)


if __name__ == "__main__":
    main()
