"""Keys and values in slots, one for each answer being written, and the attention that uses them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "lm_assets_slots"
_GROWTH = 64

Attend = Callable[..., torch.Tensor]
_Call = tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor], int | None, Attend]
"""One layer's queries, its new and its cached keys and values, its window, and its attention function."""


class Slots:
    """Layers are told apart by the order in which they attend, so one that runs twice has two caches."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        self._layers: list[list[torch.Tensor]] = []
        """Each layer's keys and values, as (slots, heads, tokens, width)."""
        self._called = self._needed = self._rows = 0
        self._attend: Attend

    def expect_prompts(self, lengths: list[int], slots: list[slice]) -> None:
        """The next pass has these prompts end to end, and each goes into all of its slots."""
        self._called, self._needed, self._attend = 0, max(lengths), partial(self._prompts, lengths, slots)
        if self._rows < slots[-1].stop:  # A server's slots are seldom all taken.
            self._rows = min(max(2 * self._rows, slots[-1].stop), self.count)

    def expect_tokens(self, positions: list[int]) -> None:
        """The next pass has one token for each of the first slots."""
        at = torch.tensor(positions, device=self.device)
        self._called, self._needed, self._attend = 0, max(positions) + 1, partial(self._tokens, at, {})

    def move(self, sources: list[int], targets: list[int]) -> None:
        source, target = (torch.tensor(slots, device=self.device) for slots in (sources, targets))
        for layer in self._layers:
            for cached in layer:
                cached[target] = cached[source]

    def attend(self, query: torch.Tensor, new: list[torch.Tensor], window: int | None, mix: Attend) -> Any:
        if self._called == len(self._layers):
            self._layers.append([part.new_zeros(0, part.shape[1], 0, part.shape[3]) for part in new])
        layer = self._layers[self._called]
        self._called += 1
        tokens, rows = max(self._needed - layer[0].shape[2], 0), self._rows - len(layer[0])
        if tokens or rows:
            layer[:] = [pad(cached, (0, 0, 0, tokens + -tokens % _GROWTH, 0, 0, 0, rows)) for cached in layer]
        return self._attend((query, new, layer, window, mix))

    def _prompts(self, lengths: list[int], slots: list[slice], call: _Call) -> torch.Tensor:
        query, new, layer, window, mix = call
        mixed = []
        parts = (part.split(lengths, 2) for part in (query, *new))
        for length, span, queries, *pair in zip(lengths, slots, *parts, strict=True):
            for cached, part in zip(layer, pair, strict=True):
                cached[span, :, :length] = part
            slides = window and window < length
            mask = _causal_mask(torch.arange(length, device=self.device), length, window) if slides else None
            group = queries.shape[1] // pair[0].shape[1]
            mixed.append(mix(queries, *(part.repeat_interleave(group, 1) for part in pair), mask))
        return torch.cat(mixed, 2).transpose(1, 2)

    def _tokens(self, at: torch.Tensor, masks: dict[int | None, torch.Tensor], call: _Call) -> torch.Tensor:
        query, new, layer, window, mix = call
        rows, (_, heads, count, width) = torch.arange(len(at), device=self.device), query.shape
        for cached, part in zip(layer, new, strict=True):
            cached[rows, :, at] = part[0].transpose(0, 1)
        if window not in masks:
            masks[window] = _causal_mask(at, self._needed, window)[:, None, None]
        # The query heads that share a key head stand in for a sequence, so that no key is repeated.
        grouped = query[0].transpose(0, 1).reshape(count, new[0].shape[1], -1, width)
        mixed = mix(grouped, *(cached[:count, :, : self._needed] for cached in layer), masks[window])
        return mixed.reshape(1, count, heads, -1)


def _causal_mask(positions: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    back = positions[:, None] - torch.arange(length, device=positions.device)
    return (back >= 0) & (back < (window or length))


def _mix(
    scale: float,
    softcap: float | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    """Attention, which is causal where no `mask` is given."""
    if not softcap:
        return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    if mask is None:
        mask = _causal_mask(torch.arange(key.shape[2], device=key.device), key.shape[2], None)
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    slots: Slots,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    mix = partial(_mix, scaling or query.shape[-1] ** -0.5, softcap)
    mixed = slots.attend(query.to(value.dtype), [key.to(value.dtype), value], sliding_window, mix)
    return mixed.contiguous(), None


AttentionInterface.register(NAME, _attention)
