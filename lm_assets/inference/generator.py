"""Generates text from a model: for sampling in training, for evaluation, for chat and for serving."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lm_assets.errors import UserError, first_line
from lm_assets.inference.batch_limits import BatchLimits
from lm_assets.inference.continuous_batch import ContinuousBatch
from lm_assets.inference.decoding_layers import decoding_layers
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.sampling import Advance, Answer, Arrivals, Request, next_tokens
from lm_assets.inference.shared_adapters import Adapter, SharedAdapters
from lm_assets.inference.static_batch import StaticBatch
from lm_assets.models import fallbacks
from lm_assets.models.families.structure import without_peft
from lm_assets.models.hardware.memory import out_of_memory
from lm_assets.models.network import Network
from lm_assets.models.probing import unless_unsupported

_BATCH_SIZE = 64
_PROBE_TOKENS = 3
# The fastest first, each with the reason for not using the one before it.
_STRATEGIES: tuple[tuple[Any, str | None], ...] = (
    (ContinuousBatch, None),
    (partial(StaticBatch, padded=True), "this architecture generates through transformers"),
    (StaticBatch, "this architecture cannot be padded, so only prompts of one length share a batch"),
    (partial(StaticBatch, cached=False), "this architecture's cache fails, so each token takes a full pass"),
)


class AnswerDoesNotFit(UserError, torch.OutOfMemoryError):
    """Memory cannot hold this answer even alone. Any others are left as far as they got."""

    def __init__(self, answer: Answer, cause: str) -> None:
        tokens = len(answer.request.prompt) + len(answer.tokens)
        super().__init__(f"Memory cannot hold one conversation of {tokens:,} tokens ({cause}); shorten it.")
        self.answer = answer


class Generator:
    """Generates in batches, the fastest way that suits the model. If it is sharded, all processes call."""

    def __init__(
        self,
        network: Network,
        stops: Iterable[int],
        batch_size: int = _BATCH_SIZE,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        """With a `prefix_cache`, a prompt's start is not computed again, where the architecture allows."""
        self.network, self.stops, self.batch_size = network, frozenset(stops), batch_size
        self.prefix_cache = prefix_cache
        self.adapters: SharedAdapters | None = None
        """Set this before any request names an adapter."""
        self._limits, self._fast_layers = BatchLimits(network), True
        self._strategy: Any = None
        self._reason: str | None = None

    @classmethod
    def of(cls, model: Any, stops: Iterable[int], longest: int, **options: Any) -> "Generator":
        """A generator for a loaded result, with or without an adapter. `longest` counts prompt and answer."""
        plain = without_peft(model)
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(plain.dtype, "fp32")
        return cls(Network(plain, precision, longest, None), stops, **options)

    def answer(self, requests: list[Request], watch: Callable[[Answer], Any] | None = None) -> list[Answer]:
        """Returns each request's answer. `watch` sees each after every token. Put equal prompts together."""
        self.write(answers := [*map(Answer, requests)], watch)
        return answers

    def answer_each(self, requests: dict[str, Request], on_done: Callable[[str, Answer], Any]) -> None:
        """Calls `on_done` with each request's key and answer, as soon as that is finished."""
        keys = {Answer(request): key for key, request in requests.items()}
        self.write(list(keys), lambda answer: answer.done and on_done(keys.pop(answer), answer))

    # Not cuDNN's attention, which would build a kernel for each new length, and so for each token.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    @torch.no_grad()
    def write(
        self, answers: list[Answer], watch: Callable[[Answer], Any] | None, arrivals: Arrivals | None = None
    ) -> None:
        """Writes until these answers and all arrivals are done. No token is ever taken back."""
        network = self.network

        def advance(going: list[Answer], logits: torch.Tensor) -> None:
            for answer, token in zip(going, next_tokens(going, logits), strict=True):
                if token in (answer.request.stops or self.stops) and not answer.stuck:
                    answer.stop = token
                elif not answer.stuck:
                    answer.tokens.append(token)
                if watch:
                    watch(answer)

        training, packed = network.model.training, network.packed
        network.model.eval()
        with network.unpacked() as model:
            if not self._strategy:
                self._probe(packed)
            if self._reason and len(answers) > 1:
                fallbacks.note("continuous batching", self._reason)
            with decoding_layers(network) if self._fast_layers else nullcontext():
                try:
                    self._write(answers, advance, arrivals)
                finally:
                    self._select([])
            while self.anyone_busy(False):  # The others need this process's part of each block.
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=network.device), use_cache=False)
        network.model.train(training)

    def _write(self, answers: list[Answer], advance: Advance, arrivals: Arrivals | None) -> None:
        """If memory runs out, the caches are dropped and the answers carry on, in smaller batches."""
        left, failed_alone, prefixes = answers, set[Answer](), self.prefix_cache

        def before_pass(adapters: list[Adapter | None]) -> None:
            self.anyone_busy(True)
            self._select(adapters)

        def arrived() -> list[Answer]:
            nonlocal left
            if new := arrivals() if arrivals else []:
                left = [answer for answer in left if not answer.done] + new
            return new

        self._limits.measure(self.batch_size, prefixes.bytes if prefixes else 0)
        while left := [answer for answer in left if not answer.done]:
            batch = self._strategy(self.network, before_pass, advance, self._limits)
            try:
                return batch.write(left, arrived)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or self.network.sharded:
                    raise
                cause = first_line(error)
            if prefixes and prefixes.bytes:
                prefixes.clear()
                continue
            if not self._limits.halve(len(batch.running), batch.prefilling):
                if (answer := next(iter(batch.running), left[0])) in failed_alone:
                    self._limits.restore()
                    del batch  # The error would keep its cache alive.
                    raise AnswerDoesNotFit(answer, cause)
                failed_alone.add(answer)
            fallbacks.note("full batch of answers", "memory ran out, so fewer are written at once")

    def _select(self, adapters: list[Adapter | None]) -> None:
        if self.adapters:
            self.adapters.select(adapters)

    def anyone_busy(self, busy: bool) -> bool:
        """The processes of a sharded model take each pass together, so each says whether it has work."""
        if not self.network.sharded:
            return busy
        self.network.group.all_reduce([count := torch.tensor([int(busy)], device=self.network.device)])
        return bool(count)

    def _probe(self, packed: bool) -> None:
        """Chooses the fastest layers and strategy that give the model's own logits."""
        network = self.network
        ids = torch.tensor(network.probes[0].ids, device=network.device)
        expected = network.model(input_ids=ids[None], use_cache=False).logits[0].float()

        def error_of_layers() -> torch.Tensor:
            with decoding_layers(network):
                logits = network.model(input_ids=ids[None], use_cache=False).logits[0].float()
            return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()

        error = 0 if network.sharded else unless_unsupported(error_of_layers)
        self._fast_layers = error is not None and bool(error <= network.probe_tolerance)
        if not self._fast_layers:
            fallbacks.note("decoding layers", "this model generates through peft's layers, which is slower")
        tried = _STRATEGIES[0 if packed else 1 : -1]
        with decoding_layers(network) if self._fast_layers else nullcontext():
            working = (entry for entry in tried if self._matches(entry[0], ids.tolist(), expected))
            self._strategy, self._reason = next(working, _STRATEGIES[-1])
        if self.prefix_cache and self._strategy is ContinuousBatch and not _rescales_keys(network.model):
            self._strategy = partial(ContinuousBatch, prefixes=self.prefix_cache)
        elif self.prefix_cache:
            fallbacks.note("prefix cache", "this architecture computes each prompt from its start")

    def _matches(self, strategy: Any, ids: list[int], expected: torch.Tensor) -> bool:
        """Whether two prefixes of `ids`, forced to continue as it does, get the `expected` logits."""
        errors = []

        def follow(going: list[Answer], logits: torch.Tensor) -> None:
            for answer, row in zip(going, logits, strict=True):
                at = len(answer.request.prompt) + len(answer.tokens)
                errors.append((row.float() - expected[at - 1]).norm() / expected[at - 1].norm())
                answer.tokens.append(ids[at])

        starts = [Answer(Request(ids[:length], _PROBE_TOKENS)) for length in (2, len(ids) - _PROBE_TOKENS)]

        def second_worst() -> torch.Tensor:  # Rounding may send one token to another expert.
            strategy(self.network, lambda _: None, follow, self._limits).write(starts)
            return torch.stack(errors).sort().values[-2]

        error = unless_unsupported(second_worst)
        return error is not None and bool(error <= self.network.probe_tolerance)


def _rescales_keys(model: Any) -> bool:
    """Whether its rotary embedding changes with a sequence's length, so that a prefix's keys do too."""
    kinds = str([getattr(module, "rope_type", "") for module in model.modules()])
    return "longrope" in kinds or "dynamic" in kinds
