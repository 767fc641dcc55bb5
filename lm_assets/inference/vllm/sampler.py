"""A `Sampler` whose tokens a vLLM server writes."""

from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Protocol

import numpy as np

from lm_assets.errors import UserError
from lm_assets.inference.sampler import OnDone
from lm_assets.inference.sampling import Answer, Arrivals, Request
from lm_assets.inference.vllm.client import ServedModel, VllmClient

_POLL_SECONDS = 0.005


class Weights(Protocol):
    def current(self) -> ServedModel:
        """Brings the server up to date, and says which of its models to sample from."""

    def close(self) -> None:
        """Takes from the server whatever it was given."""


class VllmSampler:
    is_exact = False

    def __init__(self, client: VllmClient, stops: list[int], weights: Weights) -> None:
        self._client, self.stops, self._weights = client, sorted(stops), weights
        self._model: ServedModel | None = None

    def write(
        self, answers: list[Answer], on_done: OnDone = lambda _: None, arrivals: Arrivals = list
    ) -> None:
        waiting, running = deque(answers), 0
        ended = SimpleQueue[Answer | BaseException]()
        for answer in answers:
            self._require_plain(answer.request)
        if answers and not self._model:
            self.load_weights()
        while waiting or running:
            while waiting and running < self._client.server.concurrency:
                # Daemons, so that Ctrl-C does not wait for a server that hangs.
                Thread(target=self._write_one, args=(waiting.popleft(), ended), daemon=True).start()
                running += 1
            with suppress(Empty):
                if isinstance(outcome := ended.get(timeout=_POLL_SECONDS), BaseException):
                    raise outcome
                running -= 1
                on_done(outcome)
            for answer in arrivals():
                self._require_plain(answer.request)
                waiting.append(answer)

    def load_weights(self) -> None:
        self._model = self._weights.current()

    def anyone_busy(self, busy: bool) -> bool:
        return busy

    def forget(self) -> None:
        """The server manages its prefix cache."""

    def close(self) -> None:
        self._weights.close()
        self._client.close()

    def _require_plain(self, request: Request) -> None:
        key = self._client.recipe_key
        if request.media:
            raise UserError(f"{key}: is sent only text, and the rows have images; remove the key.")
        if request.constraint:
            raise UserError(f"{key}: cannot hold answers to `output` or to a strict tool; remove the key.")

    def _write_one(self, answer: Answer, ended: SimpleQueue[Answer | BaseException]) -> None:
        try:
            while not answer.done:  # A model's generation config may make the server stop short.
                self._extend(answer)
        except BaseException as error:
            ended.put(error)
        else:
            ended.put(answer)

    def _extend(self, answer: Answer) -> None:
        assert self._model
        request, written = answer.request, len(answer.tokens)
        stops = self.stops if request.stops is None else sorted(request.stops)
        seed = int(np.random.default_rng([written, *request.seed]).integers(2**63))
        prompt, limit = request.prompt + answer.tokens, request.max_new_tokens - written
        tokens, logprobs = self._client.complete(self._model, prompt, limit, request.temperature, seed, stops)
        if tokens[-1] in stops:
            answer.stop = tokens.pop()
        answer.tokens += tokens
        answer.sampler_logprobs += logprobs
