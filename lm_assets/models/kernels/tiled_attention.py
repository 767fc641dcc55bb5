"""Attention over long sequences in bf16 on a CPU, a tile of queries at a time.

The CPU's fused kernel is slow in bf16, except forward with AMX, and in fp32 it has half the rate of bf16's
matrix products. As in that kernel, scores are computed again for the backward pass, so none are kept. A tile
may hold several branches of a prefix tree, which then read their trunk's keys once.

Up to 512 tokens, it is faster to keep the attention weights for the backward pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

# Keys come in multiples of this too, since the matrix library builds and keeps a kernel for each shape.
_TILE = 128

Part = tuple[torch.Tensor, int]
"""The positions of a sequence up to a tile's end, and how many of the last are that tile's queries."""


class Tile(NamedTuple):
    queries: slice
    runs: list[tuple[slice, slice]]
    """Its queries' keys, in runs: where each is among all positions, and among the tile's keys."""
    bias: torch.Tensor
    """The mask of the last keys. Every query sees all the keys before those."""

    def keys_of(self, part: torch.Tensor) -> torch.Tensor:
        """Its keys or values, then filler. `part` is (heads, tokens, width)."""
        filler = part[:, self.runs[0][0]][:, :1].expand(-1, -self.runs[-1][1].stop % _TILE, -1)
        return torch.cat([*(part[:, everywhere] for everywhere, _ in self.runs), filler], 1)


def plan_tiles(paths: Sequence[torch.Tensor], lengths: list[int], window: int | None) -> list[Tile]:
    """Pieces of these lengths lie end to end. Each path has the positions of a piece's entire sequence."""
    parts: dict[int, list[Part]] = defaultdict(list)
    for path, length in zip(paths, lengths, strict=True):
        start = len(path) - length
        while start < len(path):
            number, offset = divmod(int(path[start]), _TILE)
            end = min(start + _TILE - offset, len(path))
            first = max(start - window + 1, 0) if window else 0
            parts[number].append((path[first:end], end - start))
            start = end
    tiles: list[Tile] = []
    for number, members in parts.items():
        tile = _tile(number * _TILE, members, window)
        # Under a sliding window, tile after tile has the same wide mask.
        repeated = tiles and torch.equal(tile.bias, tiles[-1].bias)
        tiles.append(tile._replace(bias=tiles[-1].bias) if repeated else tile)
    return tiles


def _tile(start: int, parts: list[Part], window: int | None) -> Tile:
    keys, rows = torch.cat([path for path, _ in parts]).unique(), []
    for path, count in parts:
        back = torch.arange(len(path) - count, len(path))[:, None] - torch.arange(len(path))
        rows.append(torch.zeros(count, len(keys), dtype=torch.bool))
        rows[-1][:, torch.searchsorted(keys, path)] = (back >= 0) & (back < (window or len(path)))
    filler = -len(keys) % _TILE
    seen = pad(torch.cat(rows), (0, filler))
    common = int(seen.all(0).cumprod(0).sum())
    edges = [0, *((keys.diff() > 1).nonzero()[:, 0] + 1).tolist(), len(keys)]
    runs = [(slice(int(keys[a]), int(keys[b - 1]) + 1), slice(a, b)) for a, b in pairwise(edges)]
    queries, bias = slice(start, start + len(seen)), torch.where(seen[:, common:], 0, -torch.inf).bfloat16()
    return Tile(queries, runs, bias)


def tiled_attention(parts: list[torch.Tensor], tiles: list[Tile], scale: float) -> torch.Tensor:
    """Causal attention, tile by tile. Each tensor is (tokens, heads, width), and so is the result."""
    query, key, value = parts
    # The query heads that share a key head lie side by side, so that one product serves them all.
    grouped = (query * scale).unflatten(1, (key.shape[1], -1))
    by_head = (part.transpose(0, 1).contiguous() for part in (grouped, key, value))
    return _Tiles.apply(*by_head, tiles).transpose(0, 1).flatten(1, 2)


def _weights(queries: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    scores = queries @ keys.mT
    scores.unflatten(1, (len(bias), -1))[..., keys.shape[1] - bias.shape[1] :].add_(bias[:, None])
    return scores.softmax(-1)


def _mixed(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """`queries` and the result are (key heads, tokens, group, width)."""
    if not torch.cpu.get_capabilities().get("amx_bf16"):
        return (_weights(queries.flatten(1, 2), keys, bias) @ values).unflatten(1, queries.shape[1:3])
    mask = pad(bias, (keys.shape[1] - bias.shape[1], 0))
    parts = queries.transpose(1, 2), keys[:, None], values[:, None]
    return scaled_dot_product_attention(*parts, mask, scale=1, enable_gqa=True).transpose(1, 2)


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, tiles: list[Tile]) -> torch.Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tiles, mixed = tiles, []
        for tile in tiles:
            keys, values = map(tile.keys_of, (key, value))
            mixed.append(_mixed(query[:, tile.queries], keys, values, tile.bias))
        return torch.cat(mixed, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        query, key, value = ctx.saved_tensors
        # These sums are transposed, since a product is slow when its larger factor is.
        grad_key, grad_value = (torch.zeros(part.mT.shape, dtype=torch.float32) for part in (key, value))
        grad_query = []
        for tile in ctx.tiles:
            keys, values = map(tile.keys_of, (key, value))
            queries, grad_mixed = (part[:, tile.queries].flatten(1, 2) for part in (query, gradient))
            weights = _weights(queries, keys, tile.bias)
            grad_scores = torch._softmax_backward_data(grad_mixed @ values.mT, weights, -1, weights.dtype)
            grad_query.append(grad_scores @ keys)
            for total, part in ((grad_key, queries.mT @ grad_scores), (grad_value, grad_mixed.mT @ weights)):
                for everywhere, here in tile.runs:
                    total[..., everywhere].add_(part[..., here])
        return torch.cat(grad_query, 1).view_as(query), grad_key.to(key).mT, grad_value.to(value).mT, None
