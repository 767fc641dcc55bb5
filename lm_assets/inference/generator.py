"""The one way to have a model write: for sampling in training, for evaluation, for chat and for serving."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lm_assets.inference.continuous_batch import ContinuousBatch
from lm_assets.inference.decoding_layers import decoding_layers
from lm_assets.inference.sampling import Advance, Answer, Arrivals, Request, next_tokens
from lm_assets.inference.static_batch import StaticBatch
from lm_assets.models import fallbacks
from lm_assets.models.hardware.memory import out_of_memory
from lm_assets.models.network import Network

_WIDTH = 64
_PROBE_TOKENS = 3
# The ways to write, the fastest first, each with why the one before it would not do.
_WAYS: tuple[tuple[Any, str | None], ...] = (
    (ContinuousBatch, None),
    (partial(StaticBatch, padded=True), "this architecture generates through transformers"),
    (StaticBatch, "this architecture cannot be padded, so only prompts of one length share a batch"),
    (partial(StaticBatch, cached=False), "this architecture's cache fails, so each token takes a whole pass"),
)


class Generator:
    """With sharded weights every process must make the same calls, each with its own requests or none."""

    def __init__(self, network: Network, stops: Iterable[int], width: int = _WIDTH) -> None:
        self.network, self.stops, self.width = network, frozenset(stops), width
        self._way: Any = None
        self._reason: str | None = None

    @classmethod
    def of(cls, model: Any, stops: Iterable[int], longest: int) -> "Generator":
        """For a loaded result, with or without an adapter. `longest` counts a prompt with its answer."""
        plain = getattr(model, "get_base_model", lambda: model)()
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(plain.dtype, "fp32")
        return cls(Network(plain, precision, longest, None), stops)

    def answer(self, requests: list[Request], watch: Callable[[Answer], Any] | None = None) -> list[Answer]:
        """`watch` sees an answer after each of its tokens. Equal prompts should be next to each other."""
        self.write(answers := [*map(Answer, requests)], watch)
        return answers

    # Not cuDNN's attention, which would build a kernel for each new length, and so for each token.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    @torch.no_grad()
    def write(
        self, answers: list[Answer], watch: Callable[[Answer], Any] | None, arrivals: Arrivals | None = None
    ) -> None:
        """Until these, and all that arrive meanwhile, are done. If memory runs out, they start again."""
        network = self.network

        def advance(going: list[Answer], logits: torch.Tensor) -> None:
            for answer, token in zip(going, next_tokens(going, logits), strict=True):
                if token in self.stops:
                    answer.stop = token
                else:
                    answer.tokens.append(token)
                if watch:
                    watch(answer)

        training, packed = network.model.training, network.packed
        network.model.eval()
        with network.ordinary() as model, decoding_layers(network):
            if not self._way:
                self._way, self._reason = self._fastest_way(packed)
            if self._reason and len(answers) > 1:
                fallbacks.note("continuous batching", self._reason)
            self._write(answers, advance, arrivals)
            while self._anyone_busy(False):  # The others need this process's part of each block.
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=network.device), use_cache=False)
        network.model.train(training)

    def _write(self, answers: list[Answer], advance: Advance, arrivals: Arrivals | None) -> None:
        width, announce, left = self.width, partial(self._anyone_busy, True), answers

        def arrived() -> list[Answer]:
            nonlocal left
            if new := arrivals() if arrivals else []:
                left = [answer for answer in left if not answer.done] + new
            return new

        while left := [answer for answer in left if not answer.done]:
            width = width if arrivals else min(width, len(left))
            try:
                return self._way(self.network, announce, advance, width).write(left, arrived)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or width == 1 or self.network.sharded:
                    raise
            width //= 2
            fallbacks.note("full batch of answers", "memory ran out, so fewer are written at once")
            for answer in left:
                if not answer.done:
                    answer.tokens.clear()

    def _anyone_busy(self, busy: bool) -> bool:
        if not self.network.sharded:
            return busy
        self.network.group.all_reduce([count := torch.tensor([int(busy)], device=self.network.device)])
        return bool(count)

    def _fastest_way(self, packed: bool) -> tuple[Any, str | None]:
        ids = torch.tensor(self.network.probes[0].ids, device=self.network.device)
        whole = self.network.model(input_ids=ids[None], use_cache=False).logits[0].float()
        tried = _WAYS[0 if packed else 1 : -1]
        return next((own for own in tried if self._gives(own[0], ids.tolist(), whole)), _WAYS[-1])

    def _gives(self, way: Any, ids: list[int], whole: torch.Tensor) -> bool:
        """Whether two starts of a sequence, made to go on as it does, get the logits of one whole pass."""
        errors = []

        def follow(going: list[Answer], logits: torch.Tensor) -> None:
            for answer, row in zip(going, logits, strict=True):
                at = len(answer.request.prompt) + len(answer.tokens)
                errors.append((row.float() - whole[at - 1]).norm() / whole[at - 1].norm())
                answer.tokens.append(ids[at])

        starts = [Answer(Request(ids[:length], _PROBE_TOKENS)) for length in (2, len(ids) - _PROBE_TOKENS)]
        try:
            way(self.network, lambda: None, follow, len(starts)).write(starts)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Each architecture has its own way to refuse what it was not written for.
            return False
        # The second worst, since rounding may send a token to another expert.
        error = torch.stack(errors).sort().values[-2]
        return not error > (1e-3 if self.network.precision == "fp32" else 0.1)
