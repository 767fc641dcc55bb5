"""Spreads a stream of work over the cores, keeping its order and little of it in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import loky

# Below this many bytes, starting the processes takes longer than the work.
WORTH_PROCESSES = 8_000_000

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def cores() -> int:
    return loky.cpu_count()


def processes() -> Executor:
    one_thread = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    return loky.get_reusable_executor(cores(), env=one_thread)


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
