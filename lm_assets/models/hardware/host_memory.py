"""The host's memory, within the limits of this process's container or Slurm job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1, by their controller's name: the limit's file, and the statistic of what is in use.
_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def free_bytes() -> int:
    """Cached files count as free, since the kernel gives them up."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of this process's cgroup, and of each one above it that has a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        (limit, in_use), group = _FILES[controller], Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / name for name in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No limit is written as `max`.
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()), int(statistics.get(in_use, 0))
