"""Which examples form a step: a pure function of the training set's size, the seed and the step."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Train

# A step may repeat the rows of a small file, as when a preset is tried on one.
_ANY_BATCH, _REPEATS = 2048, 4


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's output is frozen across numpy releases, so a resumed run keeps its order.
    return np.random.RandomState([seed >> 32, seed & 0xFFFFFFFF, epoch]).permutation(size)


class Budget:
    """A run's length and the examples of each step. Each epoch is shuffled anew. Steps count from 1."""

    def __init__(self, train: Train, examples: int, tokens: int, max_length: int) -> None:
        self.train, self.size = train, examples
        if train.batch_size > max(_ANY_BATCH, _REPEATS * examples):
            raise UserError(
                f"train.batch_size: is {train.batch_size:,}, but there are only {examples:,} examples to "
                f"train on. It counts examples, not tokens; lower it to {examples:,} or fewer."
            )
        if train.epochs:
            total = max(1, round(train.epochs * examples))
            self.total = total - total % train.batch_size if train.drop_last else total
        elif train.tokens:
            all_blocks = examples == math.ceil(tokens / max_length)
            per_step = train.batch_size * (max_length if all_blocks else tokens / examples)
            self.total = int(train.tokens // per_step) * train.batch_size
        else:
            self.total = (train.steps or 0) * train.batch_size
        self.planned = math.ceil(self.total / train.batch_size)
        """The run's length for schedules and intervals, even if it stops earlier."""
        if not self.planned:
            raise UserError(
                f"The budget is less than one step of {train.batch_size} examples (there are {examples:,}); "
                "raise `train.tokens` or `train.epochs`, or lower `train.batch_size`."
            )
        self.steps = train.stop_at_step or self.planned
        if self.steps > self.planned:
            raise UserError(f"train.stop_at_step: the run has only {self.planned:,} steps; lower it.")
        self.total = min(self.total, self.steps * train.batch_size)
        self.full_steps = self.total // train.batch_size
        self.warmup = self.in_steps(train.warmup)

    def in_steps(self, length: float) -> int:
        """Converts a length to steps. One below 1 is a share of the run."""
        return int(length if length >= 1 else length * self.planned + 1e-9)

    def examples(self, step: int) -> list[int]:
        positions = range((step - 1) * self.train.batch_size, min(step * self.train.batch_size, self.total))
        return [
            int(shuffled(self.size, self.train.seed, at // self.size)[at % self.size]) for at in positions
        ]

    def rows_after(self, step: int) -> int:
        return max(self.total - step * self.train.batch_size, 0)

    def interval(self, every: float) -> int:
        return int(every) if every >= 1 else int(every * self.planned) + 1
