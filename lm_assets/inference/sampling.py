"""An answer as it is written, and the choice of its next token."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import isqrt

import numpy as np
import torch
from torch.nn.functional import pad


@dataclass(frozen=True)
class SamplingParams:
    """OpenAI's parameters of these names, which change the logits before a token is chosen."""

    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    def apply(self, logits: torch.Tensor, written: list[int], temperature: float) -> torch.Tensor:
        changes = dict(self.logit_bias)
        for token, count in Counter(written).items():
            changes[token] = changes.get(token, 0) - count * self.frequency_penalty - self.presence_penalty
        logits = logits.clone()
        logits[list(changes)] += logits.new_tensor(list(changes.values()))
        if temperature and self.top_p < 1:
            weights, order = (logits / temperature).softmax(0).sort(descending=True)
            logits[order[1:][weights.cumsum(0)[:-1] >= self.top_p]] = -torch.inf
        return logits


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    """The most tokens to write, a stop token included."""
    temperature: float = 0.0
    """0 is greedy decoding."""
    seed: tuple[int, ...] = ()
    params: SamplingParams | None = None


@dataclass(eq=False)
class Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    """The tokens so far, without the stop token."""
    stop: int | None = None
    abandoned: bool = False
    """Any thread may set this, to free its place in the batch."""

    @property
    def done(self) -> bool:
        return self.abandoned or self.stop is not None or len(self.tokens) >= self.request.max_new_tokens


Advance = Callable[[list[Answer], torch.Tensor], None]
"""Gives each answer its next token, from its row of the logits."""
Arrivals = Callable[[], list[Answer]]
"""Returns the answers that have been asked for since the last call, without waiting."""


def next_tokens(answers: list[Answer], logits: torch.Tensor) -> list[int]:
    """Each answer's next token. It depends on its logits, seed and position, and not on the batch."""
    if any(answer.request.params for answer in answers):
        logits = torch.stack([*map(_adjusted, answers, logits.float())])
    if not any(answer.request.temperature for answer in answers):
        return logits.argmax(1).tolist()
    logits = logits.float()
    temperature = logits.new_tensor([[answer.request.temperature] for answer in answers])
    weights = (logits / temperature.where(temperature > 0, 1)).softmax(1)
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
    return (block * side + within).where(temperature[:, 0] > 0, logits.argmax(1)).tolist()


def _adjusted(answer: Answer, logits: torch.Tensor) -> torch.Tensor:
    params = answer.request.params
    return params.apply(logits, answer.tokens, answer.request.temperature) if params else logits
