"""Runs tools on threads while the model generates, and hands their outcomes back in a repeatable order.

Which answers share a batch changes their rounding, and so, now and then, a sampled token. An outcome is
therefore due a fixed number of passes after its work began, and generation waits if it is not ready. That
waiting has a small budget. Once slow tools have spent it, each outcome is taken whenever it is ready.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

# Outcomes come at every so many passes, so that several prompts share a prefill.
_PASSES = 4


class Background(Generic[Item]):
    def __init__(self, threads: int, patience: float) -> None:
        """`patience` is the most seconds that generation waits, in all."""
        self._threads, self._patience, self._pass = ThreadPoolExecutor(threads), patience, 0
        self._running: dict[Future[Any], tuple[int, Item]] = {}

    def __len__(self) -> int:
        return len(self._running)

    def submit(self, item: Item, work: Callable[[], Any]) -> None:
        self._running[self._threads.submit(work)] = self._pass, item

    def after_pass(self) -> list[Item]:
        """The items whose work is due and done. It raises any error of that work."""
        self._pass += 1
        if self._pass % _PASSES:
            return []
        return self._take([future for future, (began, _) in self._running.items() if began < self._pass - 1])

    def when_idle(self) -> list[Item]:
        """As `after_pass`, when there is nothing to generate. It waits for at least one item, if any runs."""
        if not (items := self._take(list(self._running))) and self._running:
            wait(self._running, return_when=FIRST_COMPLETED)
            items = self._take(list(self._running))
        return items

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _take(self, due: list[Future[Any]]) -> list[Item]:
        started = time.monotonic()
        done = wait(due, max(self._patience, 0)).done
        self._patience -= time.monotonic() - started
        for future in (ready := [future for future in due if future in done]):
            future.result()
        return [self._running.pop(future)[1] for future in ready]
