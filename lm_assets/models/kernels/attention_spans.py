"""Divides a micro-batch's attention into spans of queries, each of which a kernel takes in one call."""

from collections.abc import Callable
from typing import NamedTuple

# A piece is long if it has more pairs of a query and a key than this.
_LONG = 2048 * 2048
_TILE_QUERIES = 256
# The branches in a span copy at most this many keys, or as many as the micro-batch has tokens.
_MOST_KEYS = 16384


class Span(NamedTuple):
    """Consecutive pieces, or a tile of one."""

    first_piece: int
    first_query: int
    first_key: int
    """Its place among the keys of all the pieces, in which an ancestor is listed for each branch."""
    lengths: list[int]
    reaches: list[int]
    """How many keys each piece has."""
    is_tile: bool = False

    @property
    def queries(self) -> slice:
        return slice(self.first_query, self.first_query + sum(self.lengths))

    @property
    def keys(self) -> slice:
        return slice(self.first_key, self.first_key + sum(self.reaches))


def plan_spans(
    lengths: list[int],
    reaches: list[int],
    window: int | None,
    is_quadratic: Callable[[int, int], bool] | None,
) -> list[Span]:
    """`is_quadratic` says whether a piece of a length and a reach would take memory for each pair.

    It is None for flash attention, which never does. But its deterministic backward pass gives every piece of
    a call the same share of the GPU, so a long piece with over twice the mean work gets a call of its own.
    """
    pairs = [length * reach for length, reach in zip(lengths, reaches, strict=True)]
    most_keys, most_pairs = max(_MOST_KEYS, sum(lengths)), max(_LONG, 2 * sum(pairs) / len(pairs))
    spans: list[Span] = []
    query = key = room = 0
    for number, (length, reach) in enumerate(zip(lengths, reaches, strict=True)):
        piece = Span(number, query, key, [length], [reach])
        if is_quadratic and pairs[number] > _LONG and is_quadratic(length, reach):
            spans, room = spans + _tiles(piece, window), 0
        elif not is_quadratic and pairs[number] > most_pairs:
            spans, room = [*spans, piece], 0
        elif reach > room:
            spans, room = [*spans, piece], most_keys - reach
        else:
            spans[-1].lengths.append(length)
            spans[-1].reaches.append(reach)
            room -= reach
        query, key = query + length, key + reach
    return spans


def _tiles(piece: Span, window: int | None) -> list[Span]:
    (length,), (reach,), tiles = piece.lengths, piece.reaches, []
    for start in range(0, length, _TILE_QUERIES):
        count, before = min(_TILE_QUERIES, length - start), reach - length + start
        unseen = max(before - window + 1, 0) if window else 0
        places = piece.first_piece, piece.first_query + start, piece.first_key + unseen
        tiles.append(Span(*places, [count], [before - unseen + count], is_tile=True))
    return tiles
