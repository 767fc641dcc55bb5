"""Runs a generator on a thread of its own, so that requests can join its batch from any other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from lm_assets.inference.generator import AnswerDoesNotFit, Generator
from lm_assets.inference.sampling import Answer

Listener = Callable[[Answer, Exception | None], None]
"""Is called on the generator's thread after each token of an answer, or with the error that ended it."""


class Scheduler:
    """Feeds answers to a generator's thread, which ends once they are done and nothing refers to it."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._thread = generator, ThreadPoolExecutor(1)
        self._arrived: SimpleQueue[tuple[list[Answer], Listener]] = SimpleQueue()

    def submit(self, answers: list[Answer], listener: Listener) -> None:
        self._arrived.put((answers, listener))
        self._thread.submit(self._work)

    def _work(self) -> None:
        listeners: dict[Answer, Listener] = {}

        def arrivals() -> list[Answer]:
            new: dict[Answer, Listener] = {}
            while not self._arrived.empty():
                new |= dict.fromkeys(*self._arrived.get())
            for answer in [answer for answer in listeners if answer.done]:
                del listeners[answer]
            listeners.update(new)
            return list(new)

        def watch(answer: Answer) -> None:
            if not answer.abandoned:
                listeners[answer](answer, None)

        arrivals()
        while unfinished := [answer for answer in listeners if not answer.done]:
            try:
                self._generator.write(unfinished, watch, arrivals)
            except Exception as error:
                for answer in [error.answer] if isinstance(error, AnswerDoesNotFit) else list(listeners):
                    if not answer.done:
                        listeners.pop(answer)(answer, error)
