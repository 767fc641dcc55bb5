"""Has every Python process of a build wait for leave before each change to a file, and each optimizer step.

So a kill can be aimed at a moment that lasts microseconds, however busy the machine is.
"""

import os
import socket
import sys
from contextlib import suppress

_SOCKET = os.environ["FAULTS_SOCKET"]
_SCRATCH = os.path.dirname(_SOCKET)
# The places, among an audit event's arguments, of the path that it changes and of that path's `dir_fd`.
_CHANGES = {
    "open": (0, None),
    "sqlite3.connect": (0, None),
    "os.remove": (0, 1),
    "os.rmdir": (0, 1),
    "os.rename": (1, 3),
    "os.link": (1, 3),
    "os.symlink": (1, 2),
}
_step_hook = None


def _announce(action, path=""):
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as watcher:
        watcher.connect(_SOCKET)
        watcher.send(f"{action} {path}".encode())
        watcher.recv(1)


def _audit(event, arguments):
    global _step_hook
    if event not in _CHANGES:
        return
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
    if register and not _step_hook:
        _step_hook = register(lambda *_: _announce("step"))
    path, folder = (None if place is None else arguments[place] for place in _CHANGES[event])
    if isinstance(path, int) or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    start = "" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
    if (path := os.path.abspath(os.path.join(start, os.fsdecode(path)))).startswith(_SCRATCH):
        _announce(event, path)


sys.addaudithook(_audit)
