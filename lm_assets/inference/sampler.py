"""What writes a model's tokens: the generator in this process, or a server."""

from collections.abc import Callable
from os.path import commonprefix
from typing import Any, Protocol

from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Arrivals, Request

OnDone = Callable[[Answer], Any]

_LEAST_COMMON_TOKENS = 64


class Sampler(Protocol):
    is_exact: bool
    """Whether it samples from the trainer's own probabilities. If not, it fills in `sampler_logprobs`."""
    stops: list[int]
    """The tokens that end an answer."""

    def write(self, answers: list[Answer], on_done: OnDone = ..., arrivals: Arrivals = ...) -> None:
        """Writes until these answers and all arrivals are done. Both functions are called on this thread."""

    def load_weights(self) -> None:
        """Is called before sampling whenever the weights in training may have changed, by every process."""

    def anyone_busy(self, busy: bool) -> bool:
        """Whether any process that must call `write` together with this one has work left."""

    def forget(self) -> None:
        """Frees what it has kept of earlier prompts."""

    def close(self) -> None: ...


class LocalSampler:
    is_exact = True

    def __init__(self, generator: Generator) -> None:
        self.generator, self.stops = generator, sorted(generator.stops)

    def write(
        self, answers: list[Answer], on_done: OnDone = lambda _: None, arrivals: Arrivals = list
    ) -> None:
        if answers or self.generator.network.sharded:
            self._compute_common_start(answers)
            self.generator.write(answers, lambda answer: answer.done and on_done(answer), arrivals)

    def load_weights(self) -> None:
        """The generator runs the very model that is trained."""

    def anyone_busy(self, busy: bool) -> bool:
        return self.generator.anyone_busy(busy)

    def forget(self) -> None:
        if self.generator.prefix_cache:
            self.generator.prefix_cache.clear()

    def close(self) -> None:
        self.forget()

    def _compute_common_start(self, answers: list[Answer]) -> None:
        """Puts what different prompts begin with, such as tools' definitions, in an empty prefix cache."""
        cache, prompts = self.generator.prefix_cache, {answer.request.token_keys for answer in answers}
        if not cache or cache.bytes or len(prompts) < 2 or self.generator.network.sharded:
            return
        images = [image.start for answer in answers for image in answer.request.media]
        length = min([len(commonprefix(list(prompts))), *images])  # type: ignore[arg-type]  # noqa: RUF071
        if length >= _LEAST_COMMON_TOKENS:
            self.generator.answer([Request(answers[0].request.prompt[:length], 1)])
