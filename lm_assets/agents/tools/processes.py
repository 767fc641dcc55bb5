"""Ends a process together with all that it started."""

import os
import signal
from contextlib import suppress

import psutil


class ProcessLost(Exception):
    """A session or an MCP server has ended, or had to be killed."""


def kill_descendants(pid: int) -> list[psutil.Process]:
    """Returns them, since they may take a moment to end."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    return descendants


def kill_group(leader: int) -> None:
    """This also reaches a process whose parent has ended, unless it has left the group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def has_children() -> bool:
    """A quick test, since finding descendants reads every process on the machine."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
