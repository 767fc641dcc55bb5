"""A paged KV cache, which grows and shrinks with the tokens in use."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from lm_assets.models.batching.uploading import upload

PAGE = 64
"""The tokens in a page."""
SPARE = 0.25
"""A pool holds at most this share of free pages, and a few more."""
_FEW_PAGES = 4

Layout = list[list[torch.Tensor]]
"""For each layer, empty keys and values that show their heads, width and number format."""


def page_count(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Span:
    """Consecutive tokens in the cache: a prompt, or what one answer has written after it."""

    pool: "Pool"
    start: int
    """The position of its first token."""
    length: int
    pages: list[int] = field(default_factory=list)
    shift: int = 0
    """For a prompt with images, what M-RoPE adds to the position of each token that follows it."""

    def places(self, first: int, last: int) -> np.ndarray:
        """Two rows: the page of each of its tokens from `first` up to `last`, and the place in that page."""
        page, offset = np.divmod(np.arange(first, last), PAGE)
        return np.stack([np.array(self.pages, np.int64)[page], offset])


class Pool:
    """Pages of keys and values. A page has the same number in every layer."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.capacity = device, 0
        self._layers: list[list[torch.Tensor]] = []

    @property
    def token_bytes(self) -> int:
        """What one token takes in all the layers. It is 0 until a pass has used the pool."""
        return sum(x.shape[1] * x.shape[3] * x.element_size() for layer in self._layers for x in layer)

    def layer(self, index: int, like: list[torch.Tensor]) -> list[torch.Tensor]:
        """A layer's keys and values, as (pages, heads, PAGE, width). `like` are some that it has computed."""
        if index == len(self._layers):
            self._layers.append([x.new_zeros(self.capacity, x.shape[1], PAGE, x.shape[-1]) for x in like])
        return self._layers[index]

    @property
    def layout(self) -> Layout:
        return [[x.new_empty(0, *x.shape[1:]) for x in layer] for layer in self._layers]

    def read(self, span: Span, first: int, last: int) -> torch.Tensor:
        """A copy of a span's tokens from `first` up to `last`. Each row has all the layers, side by side."""
        pages, offsets = upload(span.places(first, last), self.device)
        return torch.cat([x[pages, :, offsets].flatten(1) for layer in self._layers for x in layer], 1)

    def write(self, span: Span, first: int, rows: torch.Tensor, layout: Layout) -> None:
        """Puts rows that were read from a pool of this layout into a span, from its token `first` on."""
        pages, offsets = upload(span.places(first, first + len(rows)), self.device)
        targets = [x for index, like in enumerate(layout) for x in self.layer(index, like)]
        for x, part in zip(targets, rows.split([x.shape[1] * x.shape[3] for x in targets], 1), strict=True):
            x[pages, :, offsets] = part.unflatten(1, (x.shape[1], -1)).to(x.dtype)

    def growth(self, spans: Iterable[Span]) -> int:
        """How many more pages than it has it would need for its own among these spans. It may be negative."""
        return sum(page_count(span.length) for span in spans if span.pool is self) - self.capacity

    def hold(self, spans: Iterable[Span]) -> None:
        """Gives its own among these spans the pages that they lack, and frees all other pages."""
        held = [span for span in spans if span.pool is self]
        if not (needed := sum(page_count(span.length) for span in held)):
            self.capacity, self._layers = 0, []
            return
        spare = int(needed * SPARE) + _FEW_PAGES
        if not needed <= self.capacity <= needed + spare:
            self._resize(held, needed + spare // 2)
        if lacking := [span for span in held if len(span.pages) < page_count(span.length)]:
            free = sorted(set(range(self.capacity)).difference(*(span.pages for span in held)), reverse=True)
            for span in lacking:
                span.pages += [free.pop() for _ in range(page_count(span.length) - len(span.pages))]

    def _resize(self, spans: list[Span], capacity: int) -> None:
        """Moves the pages in use to the front of new tensors, one layer at a time."""
        kept: list[int] = []
        for span in spans:
            kept += span.pages
            span.pages = list(range(len(kept) - len(span.pages), len(kept)))
        self.capacity, order = capacity, upload(kept + [0] * (capacity - len(kept)), self.device)
        for layer in self._layers:
            layer[:] = [cached.index_select(0, order) for cached in layer]
