"""Attention over the paged KV cache, for a pass over prompts and for a pass of one token for each answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from lm_assets.inference.kv_cache import PAGE, Pool, Span
from lm_assets.models.batching.uploading import upload
from lm_assets.models.probing import unless_unsupported

NAME = "lm_assets_paged"


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


class Piece(NamedTuple):
    """The tokens of `span` from `first` up to `last`. An answer's span follows its `prompt`."""

    span: Span
    first: int
    last: int
    prompt: Span | None = None
    blocks: Sequence[tuple[int, int]] = ()
    """The span's images, if each one's tokens attend to its later ones too. `last` lies within none."""


class Prefill:
    """A pass over pieces that lie end to end. Any tokens after the last are filler, and are not cached."""

    def __init__(self, pieces: list[Piece], device: torch.device, only_sliding: bool = False) -> None:
        """With `only_sliding`, the layers without a window stay causal within images."""

        def places(span: Span, first: int, last: int) -> tuple[Pool, torch.Tensor, torch.Tensor]:
            pages, offsets = upload(span.places(first, last), device)
            return span.pool, pages, offsets

        self._layers, self._lengths = count(), [piece.last - piece.first for piece in pieces]
        self._targets = [places(*piece[:3]) for piece in pieces]
        self._sources = [
            [*([places(prompt, 0, prompt.length)] if prompt else []), places(span, 0, last)]
            if prompt or first
            else []
            for span, first, last, prompt, _ in pieces
        ]
        """Where all the keys of each piece lie, if it has any besides its own."""
        self._blocks = [[block for block in p.blocks if p.first < block[1] <= p.last] for p in pieces]
        self._only_sliding = only_sliding

    def attend(self, query: torch.Tensor, new: list[torch.Tensor], options: Options) -> torch.Tensor:
        index, mixed, filler = next(self._layers), [], query.shape[2] - sum(self._lengths)
        parts = (part.split([*self._lengths, filler], 2) for part in (query, *new))
        is_causal = self._only_sliding and not options.window
        for (pool, pages, offsets), sources, blocks, queries, *pair in zip(
            self._targets, self._sources, self._blocks, *parts, strict=False
        ):
            for which, cached in enumerate(pool.layer(index, new)):
                cached[pages, :, offsets] = pair[which][0].transpose(0, 1)
                if read := [source.layer(index, new)[which][p, :, o] for source, p, o in sources]:
                    pair[which] = (torch.cat(read) if read[1:] else read[0]).transpose(0, 1)[None]
            mixed.append(_causal_attention(queries, pair[0], pair[1], options, [] if is_causal else blocks))
        if filler:
            mixed.append(new[1].new_zeros(1, query.shape[1], filler, new[1].shape[3]))
        return torch.cat([part.transpose(1, 2) for part in mixed], 1)


def _causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: Options,
    blocks: list[tuple[int, int]],
) -> torch.Tensor:
    """The queries are those of the last keys. Within each of the `blocks` of keys, they also look ahead."""
    (scale, window, softcap), length, reach = options, query.shape[2], key.shape[2]
    group = query.shape[1] // key.shape[1]
    if length == reach <= (window or reach) and not (softcap or blocks):
        key, value = (part.repeat_interleave(group, 1) for part in (key, value))
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    mask = torch.ones(length, reach, dtype=torch.bool, device=key.device).tril_(reach - length)
    for start, end in blocks:
        mask[max(start - reach + length, 0) : end - reach + length, start:end].fill_(True)
    if window:
        mask.triu_(reach - length - window + 1)
    # Each key head is a batch of its own, so that a long prompt's keys are not repeated for each query head.
    query = query[0].unflatten(0, (-1, group))
    key, value = (part.transpose(0, 1).expand(-1, group, -1, -1) for part in (key, value))
    if softcap:
        scores = (query @ key.mT).mul_(scale / softcap).tanh_().mul_(softcap).masked_fill_(~mask, -torch.inf)
        mixed = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        mixed = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return mixed.flatten(0, 1)[None]


class _Rows(NamedTuple):
    """A row is one query head of one answer, at one page. Rows are ordered either by page or by answer."""

    by_answer: torch.Tensor
    """Puts rows that are ordered by page in the order (answers, heads, pages)."""
    by_page: torch.Tensor
    queries: torch.Tensor
    """The query of each row, ordered by page."""
    scores: torch.Tensor
    outputs: torch.Tensor


class Decode:
    """A pass over the last token of each sequence, which is a prompt's span and then an answer's.

    The queries are brought to the pages, so no key is copied, and a shared page is read once for all its
    answers. Only the scores are gathered by answer, for the softmax.
    """

    def __init__(self, sequences: Sequence[tuple[Span, Span]], device: torch.device) -> None:
        readers = Counter(span for sequence in sequences for span in sequence)
        self._layers = count()
        self._extents: dict[Pool, tuple[int, int]] = {}
        """How many of each pool's pages are read, and by how many answers at the most."""
        for span, reading in readers.items():
            pages, seats = self._extents.get(span.pool, (0, 0))
            self._extents[span.pool] = max(pages, max(span.pages) + 1), max(seats, reading)
        *firsts, self._seats = np.cumsum([0, *(pages * seats for pages, seats in self._extents.values())])
        first_seat = dict(zip(self._extents, firsts, strict=True))
        # For each page of each sequence: the page's first seat, its count of seats, this sequence's seat, the
        # page's first position, and the span's end. A short sequence is padded with a page of zeros.
        table = np.zeros(
            (5, len(sequences), max(len(a.pages) + len(b.pages) for a, b in sequences)), np.int64
        )
        table[0], table[1] = self._seats, 1
        for row, (prompt, answer) in enumerate(sequences):
            for span, at in ((prompt, 0), (answer, len(prompt.pages))):
                readers[span] -= 1
                entry, seats = table[:, row, at : at + len(span.pages)], self._extents[span.pool][1]
                entry[0], entry[1] = first_seat[span.pool] + seats * np.array(span.pages), seats
                entry[2], entry[4] = readers[span], span.start + span.length
                entry[3] = range(span.start, span.start + span.length, PAGE)
        self._table, self._pool = upload(table, device), sequences[0][1].pool
        last = [(answer.pages[-1], (answer.length - 1) % PAGE) for _, answer in sequences]
        self._pages, self._offsets = upload(np.transpose(last), device)
        self._rows: dict[tuple[int, int, int], _Rows] = {}
        self._biases: dict[int | None, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, new: list[torch.Tensor], options: Options) -> torch.Tensor:
        index, (_, heads, answers, width), (scale, window, softcap) = next(self._layers), query.shape, options
        for cached, part in zip(self._pool.layer(index, new), new, strict=True):
            cached[self._pages, :, self._offsets] = part[0].transpose(0, 1)
        if (shape := (heads, new[1].shape[1], new[1].shape[3])) not in self._rows:
            self._rows[shape] = self._plan_rows(*shape)
        if window not in self._biases:
            self._biases[window] = self._bias(window)
        rows, layers = self._rows[shape], [pool.layer(index, new) for pool in self._extents]
        queries = query[0].transpose(0, 1).reshape(-1, width).index_select(0, rows.queries)
        self._multiply(queries, (key.transpose(2, 3) for key, _ in layers), rows.scores, heads)
        scores = rows.scores.index_select(0, rows.by_answer).view(answers, heads, -1)
        if softcap:
            scores, scale = scores.mul_(scale / softcap).tanh_(), softcap
        weights = torch.add(self._biases[window], scores, alpha=scale).softmax(2).view(-1, PAGE)
        self._multiply(weights.index_select(0, rows.by_page), (v for _, v in layers), rows.outputs, heads)
        outputs = rows.outputs.index_select(0, rows.by_answer).view(1, answers, heads, -1, shape[2])
        return outputs.sum(3).to(query.dtype)

    def _multiply(
        self, rows: torch.Tensor, pools: Iterator[torch.Tensor], out: torch.Tensor, heads: int
    ) -> None:
        """Multiplies each row by its page. The results are fp32, since 16 bits would blur large scores."""
        end = 0
        for (pages, seats), cached in zip(self._extents.values(), pools, strict=True):
            start, end, right = end, end + pages * seats * heads, cached[:pages].flatten(0, 1)
            left, result = (x[start:end].view(len(right), -1, x.shape[1]) for x in (rows, out))
            if right.dtype != torch.float32 and _widens_products(right.device, right.dtype):
                torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32, out=result)
            else:
                torch.bmm(left.float(), right.float(), out=result)

    def _plan_rows(self, heads: int, key_heads: int, width: int) -> _Rows:
        """By page, the order is (pools, pages, key heads, seats, the query heads of one key head)."""
        device, group, total = self._table.device, heads // key_heads, (int(self._seats) + 1) * heads
        first, seats, seat = self._table[:3, :, None, None]
        key_head, member = (torch.arange(size, device=device) for size in (key_heads, group))
        by_answer = (
            first * heads + (key_head[:, None, None] * seats + seat) * group + member[:, None]
        ).flatten()
        by_page = by_answer.new_zeros(total).scatter_(
            0, by_answer, torch.arange(len(by_answer), device=device)
        )
        scores, outputs = (by_page.new_zeros(total, size, dtype=torch.float32) for size in (PAGE, width))
        return _Rows(by_answer, by_page, by_page // self._table.shape[2], scores, outputs)

    def _bias(self, window: int | None) -> torch.Tensor:
        starts, ends = self._table[3:, :, :, None]
        positions = starts + torch.arange(PAGE, device=starts.device)
        hidden = positions >= ends
        if window:
            hidden |= positions < ends.amax(1, keepdim=True) - window
        bias = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
        return bias.view(len(bias), 1, -1)


@cache
def _widens_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product of 16-bit factors can give fp32, as on CUDA since torch 2.8."""
    x = torch.ones(1, 8, 8, dtype=dtype, device=device)
    return unless_unsupported(lambda: torch.bmm(x, x, out_dtype=torch.float32, out=x.float())) is not None


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    paged: Prefill | Decode,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Layers are told apart by the order in which they attend, so one that runs twice has two caches."""
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    with torch.autocast(query.device.type, enabled=False):
        return paged.attend(query.to(value.dtype), [key.to(value.dtype), value], options), None


AttentionInterface.register(NAME, _attention)
