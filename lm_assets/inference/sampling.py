"""An answer as it is written, and the choice of its next token."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from lm_assets.data.images.media import Media, keyed_ids
from lm_assets.inference.shared_adapters import Adapter
from lm_assets.models.batching.uploading import upload
from lm_assets.models.vision.inputs import Vision

_DIGIT_BITS = 10


@dataclass(frozen=True)
class SamplingParams:
    """OpenAI's parameters of these names, which change the logits before a token is chosen."""

    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    def changes(self, written: list[int]) -> dict[int, float]:
        """What is added to the logits of some tokens, after those that have been `written`."""
        changes = dict(self.logit_bias)
        for token, count in Counter(
            written if self.frequency_penalty or self.presence_penalty else ()
        ).items():
            changes[token] = changes.get(token, 0) - count * self.frequency_penalty - self.presence_penalty
        return changes


@dataclass(frozen=True, eq=False)
class Constraint:
    """A grammar that an answer must follow. `Constraints` makes these."""

    start: Any
    """llguidance's matcher before any token. Each answer has a copy."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    """The most tokens to write, a stop token included."""
    temperature: float = 0.0
    """0 is greedy decoding."""
    seed: tuple[int, ...] = ()
    params: SamplingParams | None = None
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    """Asks for each token's log-probability, with so many of the likeliest tokens at its place."""
    adapter: Adapter | None = None
    """One of the generator's shared adapters."""
    stops: frozenset[int] | None = None
    """The tokens that end the answer, in place of the generator's."""
    media: tuple[Media, ...] = ()
    """The prompt's images."""
    vision: Vision | None = field(default=None, compare=False)
    """Holds and encodes them, in place of the network's."""

    @cached_property
    def token_keys(self) -> tuple[Hashable, ...]:
        """What each token of the prompt is known by, wherever keys and values are shared or kept.

        A token's key must hold all of its input: for a picture's placeholder, the id would not be enough.
        """
        return tuple(keyed_ids(np.array(self.prompt), self.media).tolist() if self.media else self.prompt)

    @property
    def identity(self) -> Hashable:
        """Equal for two requests whose prompts have the same keys and values."""
        return self.adapter, self.token_keys


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one place: before any temperature, penalty or constraint."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    """The tokens so far, without the stop token."""
    stop: int | None = None
    abandoned: bool = False
    """Any thread may set this, to free its place in the batch."""
    constrained_logprobs: list[float] = field(default_factory=list)
    """With a constraint, the log-probability of each token, and of the stop, among those that it allowed."""
    stuck: bool = False
    """Its constraint allows no further token, as when a grammar outgrows its limits. It counts as cut off."""
    logprobs: list[Logprobs] = field(default_factory=list)
    """If the request asks for them: one for each token, and for the stop."""
    sampler_logprobs: list[float] = field(default_factory=list)
    """Where a server sampled it: the log-probability that each token, and the stop, was drawn with."""
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""

    @property
    def done(self) -> bool:
        ended = self.abandoned or self.stuck or self.stop is not None
        return ended or len(self.tokens) >= self.request.max_new_tokens

    @property
    def sampled(self) -> list[int]:
        """Its tokens, with any stop token."""
        return self.tokens if self.stop is None else [*self.tokens, self.stop]

    @cached_property
    def matcher(self) -> Any:
        """Where it is in its constraint, if it has one."""
        return self.request.constraint and self.request.constraint.start.deep_copy()


Advance = Callable[[list[Answer], torch.Tensor], None]
"""Gives each answer its next token, from its row of the logits."""
Arrivals = Callable[[], list[Answer]]
"""Returns the answers that have been asked for since the last call, without waiting."""
BeforePass = Callable[[list[Adapter | None]], Any]
"""Is told the adapter of each sequence in a pass, or of each token where they are packed."""


def next_tokens(answers: list[Answer], logits: torch.Tensor) -> list[int]:
    """Each answer's next token. It depends on its logits, seed and position, and not on the batch.

    The host waits for the device once, for the result. Constraints and log-probabilities add further waits.
    """
    tokens = _allowed_choices(answers, _penalized(answers, logits))
    if rows := [row for row, answer in enumerate(answers) if answer.request.top_logprobs is not None]:
        asked = logits[upload(rows, logits.device)]
        _add_logprobs([answers[row] for row in rows], asked, [tokens[row] for row in rows])
    return tokens


def _add_logprobs(answers: list[Answer], logits: torch.Tensor, tokens: list[int]) -> None:
    logprobs = logits.float().log_softmax(1)
    chosen = logprobs.gather(1, upload(tokens, logits.device)[:, None])[:, 0]
    values, ids = logprobs.topk(max(answer.request.top_logprobs or 0 for answer in answers))
    for answer, logprob, *top in zip(answers, chosen.tolist(), ids.tolist(), values.tolist(), strict=True):
        answer.logprobs.append(Logprobs(logprob, [*zip(*top, strict=True)][: answer.request.top_logprobs]))


def _allowed_choices(answers: list[Answer], logits: torch.Tensor) -> list[int]:
    if not any(answer.request.constraint for answer in answers):
        return _chosen(answers, logits)
    logits = logits.float().masked_fill(upload(_forbidden(answers, logits.shape[1]), logits.device), -inf)
    tokens = _chosen(answers, logits)
    logprobs = logits.log_softmax(1).gather(1, upload(tokens, logits.device)[:, None])[:, 0].tolist()
    for answer, token, logprob in zip(answers, tokens, logprobs, strict=True):
        if answer.matcher:
            answer.stuck = answer.matcher.is_error() or not answer.matcher.consume_token(token)
            answer.constrained_logprobs.append(logprob)
    return tokens


def _forbidden(answers: list[Answer], vocabulary: int) -> np.ndarray:
    """Marks the tokens that each answer's constraint rules out, with any that the tokenizer lacks."""
    forbidden = np.zeros((len(answers), vocabulary), bool)
    for row, answer in enumerate(answers):
        if answer.matcher:
            bits = np.frombuffer(answer.matcher.compute_bitmask(), np.uint8)
            forbidden[row] = np.unpackbits(bits, count=vocabulary, bitorder="little") == 0
    return forbidden


def _chosen(answers: list[Answer], logits: torch.Tensor) -> list[int]:
    requests = [answer.request for answer in answers]
    if not any(request.temperature for request in requests):
        return logits.argmax(1).tolist()
    logits = logits.float()
    settings = [(r.temperature, r.params.top_p if r.params and r.temperature else 1) for r in requests]
    temperature, top_p = upload(settings, logits.device, torch.float32).split(1, 1)
    weights = (logits / temperature.where(temperature > 0, 1)).softmax(1)
    if any(share < 1 for _, share in settings):
        weights *= _nucleus(weights, top_p) | (top_p >= 1)
    # The largest of weight over exponential noise is an exact sample, and rounding seldom changes which that
    # is. Choosing a block of tokens first, and then one in it, takes far less noise.
    side = isqrt(logits.shape[1] - 1) + 1
    blocks = pad(weights, (0, side * side - logits.shape[1])).view(-1, side, side)
    draws = [
        np.random.default_rng([len(answer.tokens), *answer.request.seed]).standard_exponential((2, side))
        for answer in answers
    ]
    noise = upload(np.stack(draws), logits.device, torch.float32).clamp_(min=1e-30)
    block = (blocks.sum(2) / noise[:, 0]).argmax(1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, 1]).argmax(1)
    return (block * side + within).where(temperature[:, 0] > 0, logits.argmax(1)).tolist()


def _penalized(answers: list[Answer], logits: torch.Tensor) -> torch.Tensor:
    changes = {
        row * logits.shape[1] + token: change
        for row, answer in enumerate(answers)
        if answer.request.params
        for token, change in answer.request.params.changes(answer.tokens).items()
    }
    if not changes:
        return logits
    places, amounts = (
        upload([*changes], logits.device),
        upload([*changes.values()], logits.device, torch.float32),
    )
    return logits.float().flatten().index_add(0, places, amounts).view(logits.shape)


def _nucleus(weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Marks each row's fewest likeliest tokens whose weights reach `top_p`. Of equals, the first count.

    A radix select finds the least of those weights with no sort. Floats from 0 to 1 are ordered as their low
    30 bits are, and each round fixes the next ten from a histogram of the weights.
    """
    bits, bins, top_p = weights.view(torch.int32), 1 << _DIGIT_BITS, top_p.clamp(min=1e-30)
    least = torch.zeros_like(bits[:, :1])
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = (bits - least).bitwise_right_shift_(shift).clamp_(0, bins - 1).long()
        from_top = weights.new_zeros(len(bits), bins).scatter_add_(1, digits, weights).flip(1).cumsum(1)
        least += (from_top[:, :-1] >= top_p).sum(1, keepdim=True, dtype=torch.int32) << shift
    above, equal = bits > least, bits == least
    lacking = (top_p - (weights * above).sum(1, keepdim=True)).clamp_(min=1e-30)
    return above | equal & ((equal.cumsum(1, dtype=torch.int32) - 1) * weights < lacking)
