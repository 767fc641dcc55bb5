"""Spreads a stream of work over the cores, keeping its order and little of it in memory."""

import gc
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import loky

# Below this many bytes, starting the processes takes longer than the work.
WORTH_PROCESSES = 8_000_000
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
# loky takes 300 MB of growth for a leak, and warns. A worker comes to that over a gigabyte of text.
_LEAK_LIMIT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "2e9"}
# loky keeps a pool for each thread that asks for one, so a single thread asks on behalf of all.
_POOL_OWNER = ThreadPoolExecutor(1)

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def cores() -> int:
    return loky.cpu_count()


def processes() -> Executor:
    """A pool with one process for each core, shared by every thread."""
    options = {"env": _ONE_THREAD | _LEAK_LIMIT, "initializer": _prepare, "initargs": (os.getpid(),)}
    return _POOL_OWNER.submit(loky.get_reusable_executor, cores(), **options).result()


def _prepare(parent: int) -> None:
    _exit_with(parent)
    gc.set_threshold(100_000)  # Rows hold no reference cycles, so frequent collections only cost time.


def without_torch(work: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """Calls `work` in a new process that cannot import torch, which transformers takes seconds to load."""
    quiet = {"TRANSFORMERS_VERBOSITY": "error"}
    pool = loky.ProcessPoolExecutor(1, initializer=_hide_torch, initargs=(os.getpid(),), env=quiet)
    try:
        return pool.submit(work, *arguments).result()
    finally:
        pool.shutdown(wait=False)


def _hide_torch(parent: int) -> None:
    _exit_with(parent)
    sys.modules["torch"] = None  # type: ignore[assignment]


def _exit_with(parent: int) -> None:
    """Ignores Ctrl-C, which the parent handles, and exits when the parent does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def ordered_map(work: Callable[[Task], Outcome], tasks: Iterable[Task], spread: bool) -> Iterator[Outcome]:
    if not spread or cores() == 1:
        yield from map(work, tasks)
        return
    pool = processes()
    pending: deque[Future[Outcome]] = deque()
    for task in tasks:
        pending.append(pool.submit(work, task))
        if len(pending) > 2 * cores():
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
