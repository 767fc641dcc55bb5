"""An answer as it is written, and the choice of its next token."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isqrt

import numpy as np
import torch
from torch.nn.functional import pad


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    room: int
    """The most tokens to write, a stop token included."""
    temperature: float = 0.0
    """0 is greedy."""
    seed: tuple[int, ...] = ()


@dataclass(eq=False)
class Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    """Without the stop token."""
    stop: int | None = None

    @property
    def done(self) -> bool:
        return self.stop is not None or len(self.tokens) >= self.request.room


Advance = Callable[[list[Answer], torch.Tensor], None]
"""Gives each answer its next token, from its row of the logits."""


def next_tokens(answers: list[Answer], logits: torch.Tensor) -> list[int]:
    """A sample depends on its logits, its seed and its place in the answer, and on nothing beside it."""
    if not any(answer.request.temperature for answer in answers):
        return logits.argmax(1).tolist()
    heat = torch.tensor([[answer.request.temperature] for answer in answers], device=logits.device)
    weights = (logits.float() / heat.where(heat > 0, 1)).softmax(1)
    # The largest of weight over exponential noise is an exact sample, and rounding seldom changes which that
    # is. Choosing a block of tokens first, and then one in it, takes far less noise.
    side = isqrt(logits.shape[1] - 1) + 1
    blocks = pad(weights, (0, side * side - logits.shape[1])).view(-1, side, side)
    draws = [
        np.random.default_rng([len(answer.tokens), *answer.request.seed]).standard_exponential((2, side))
        for answer in answers
    ]
    noise = torch.tensor(np.stack(draws), dtype=torch.float32, device=logits.device).clamp_(min=1e-30)
    block = (blocks.sum(2) / noise[:, 0]).argmax(1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, 1]).argmax(1)
    return (block * side + within).where(heat[:, 0] > 0, logits.argmax(1)).tolist()
