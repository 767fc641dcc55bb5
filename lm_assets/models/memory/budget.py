"""The rule by which a run keeps within its memory. `plan` shares it, so it imports no torch."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from lm_assets.models.hardware.costs import CPU_MICRO_BATCH, stream_tokens
from lm_assets.models.memory.footprint import Footprint, Savings

GPU_MICRO_BATCH = 16384
# With fewer tokens at once a device idles, and recomputing costs less.
_LEAST_ON_CPU, _LEAST_ON_GPU = 256, 1024
_STEP, _LONGEST = 32, 1 << 26


def means_in_order(blocks: int, gpu: bool, always_recompute: bool) -> list[Savings]:
    """Every choice of savings, from the cheapest. A CPU has nowhere to offload to."""
    counts = range(blocks if always_recompute else 0, blocks + 1)
    return [*map(Savings, counts), Savings(blocks, True), *[Savings(blocks, True, True)] * gpu]


@dataclass(frozen=True)
class MemoryBudget:
    footprint: Footprint
    limit: float
    """The bytes that one process may use."""

    @cached_property
    def means(self) -> list[Savings]:
        run = self.footprint
        return means_in_order(run.shape.layers, run.gpu, run.train.gradient_checkpointing)

    def savings(self, tokens: int) -> Savings:
        """The cheapest means that fit a micro-batch of this many tokens, or else all of them."""
        fitting = (means for means in self.means if self.footprint.peak(tokens, means) <= self.limit)
        return next(fitting, self.means[-1])

    def peak(self, tokens: int) -> float:
        return self.footprint.peak(tokens, self.savings(tokens))

    @cached_property
    def longest_row(self) -> int:
        return self._most_tokens(self.means[-1])

    @cached_property
    def micro_batch_tokens(self) -> int:
        """What fits with no other means, unless that is very little. A longer row goes alone."""
        least, most = (
            (_LEAST_ON_GPU, GPU_MICRO_BATCH) if self.footprint.gpu else (_LEAST_ON_CPU, CPU_MICRO_BATCH)
        )
        fitting = max(min(self._most_tokens(self.means[0]), most), min(self.longest_row, least), _STEP)
        return self.footprint.train.micro_batch_tokens or fitting

    def is_ample(self, max_length: int) -> bool:
        """Whether a CPU needs no saving, also with two micro-batches at once and all its kernels cached."""
        run = self.footprint
        each = max(min(2 * max_length, stream_tokens(run.shape).stop), CPU_MICRO_BATCH)
        return not run.gpu and run.peak(max(2 * each, max_length), self.means[0]) + run.kernels <= self.limit

    def allows_streams(self, max_length: int) -> bool:
        """Also whether a shared prefix may come on top of a micro-batch's tokens."""
        return self.is_ample(max_length) and not self.footprint.train.micro_batch_tokens

    def _most_tokens(self, savings: Savings) -> int:
        sizes = range(_STEP, _LONGEST, _STEP)
        return _STEP * bisect_right(
            sizes, self.limit, key=lambda tokens: self.footprint.peak(tokens, savings)
        )
