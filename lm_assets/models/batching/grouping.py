"""Divides rows among processes, streams and micro-batches."""

from heapq import heapreplace
from typing import NamedTuple, TypeVar

from lm_assets.models.batching.prefix_trees import (
    LEAST_SAVING,
    Rows,
    distinct_tokens,
    tree_groups,
    worth_sharing,
)

T = TypeVar("T")

# With a larger share of the tokens, one stream would still be at work when all threads together had ended.
_LARGER_STREAM = 0.6


class Division(NamedTuple):
    shares: list[list[list[int]]]
    """Each process's micro-batches, as indices of rows."""
    trees: bool
    computed_tokens: int


def in_trees(rows: Rows, budget: int, processes: int, free_trunk: bool, streams: int = 1) -> Division | None:
    """Divides the rows into prefix trees. None where that would save little."""
    if not worth_sharing(rows):
        return None
    shares = tree_groups(rows, budget, processes, free_trunk, streams)
    computed = sum(group_tokens(rows, group, True) for share in shares for group in share)
    tokens = sum(len(segment.ids) for row in rows for segment in row)
    return Division(shares, True, computed) if computed < (1 - LEAST_SAVING) * tokens else None


def without_trees(rows: Rows, budget: int, processes: int, packed: bool, streams: int = 1) -> Division:
    lengths = [[len(segment.ids) for segment in row] for row in rows]
    ordered = sorted(range(len(rows)), key=lambda index: -sum(lengths[index]))
    shares = [_first_fit(ordered[at::processes], lengths, budget, packed, streams) for at in range(processes)]
    return Division(shares, False, sum(map(sum, lengths)))


def in_streams(rows: Rows, budget: int, sharing: bool, computed: int, allowed: range) -> Division | None:
    """Divides one process's rows between two streams. One stream alone would compute `computed` tokens.

    None where two would be no faster, or where the largest micro-batch's size is not `allowed`.
    """
    division = in_trees(rows, budget, 1, free_trunk=True, streams=2) if sharing else None
    (groups,), trees, total = division or without_trees(rows, budget, 1, packed=True, streams=2)
    sizes, most = [group_tokens(rows, group, trees) for group in groups], int(_LARGER_STREAM * computed)
    if not (sizes and max(sizes) in allowed and max(sizes) <= most):
        return None
    ordered = sorted(range(len(groups)), key=lambda at: -sizes[at])
    halves = _evenly(ordered, [[size] for size in sizes], 2, most)
    return Division([[groups[at] for at in half] for half in halves], trees, total) if halves else None


def group_tokens(rows: Rows, group: list[int], tree: bool) -> int:
    segments = [segment for at in group for segment in rows[at]]
    return distinct_tokens(segments) if tree else sum(len(segment.ids) for segment in segments)


def consecutive_groups(sizes: dict[T, int], limit: float) -> list[list[T]]:
    """Groups the keys in order, with at most `limit` in each group. A key over the limit goes alone."""
    groups: list[list[T]] = []
    left = 0.0
    for key, size in sizes.items():
        if size > left:
            groups.append([])
            left = limit
        groups[-1].append(key)
        left -= size
    return groups


def _first_fit(
    ordered: list[int], lengths: list[list[int]], budget: int, packed: bool, streams: int
) -> list[list[int]]:
    """Groups the rows longest first, then evens the groups out if that fits. An overlong row goes alone."""
    groups: list[list[int]] = []
    contents: list[list[int]] = []
    for index in ordered:
        for members, sequences in zip(groups, contents, strict=True):
            joined = sequences + lengths[index]
            if (sum(joined) if packed else len(joined) * max(joined)) <= budget:
                members.append(index)
                sequences += lengths[index]
                break
        else:
            groups.append([index])
            contents.append(list(lengths[index]))
    count = min(len(groups) + -len(groups) % streams, len(ordered))
    return (packed and _evenly(ordered, lengths, count, budget)) or groups


def _evenly(ordered: list[int], lengths: list[list[int]], count: int, budget: int) -> list[list[int]] | None:
    """Groups of like size lower the peak of memory, and need fewer kernels on a CPU."""
    groups: list[list[int]] = [[] for _ in range(count)]
    used = [(0, place) for place in range(count)]
    for index in ordered:
        (tokens, place), size = used[0], sum(lengths[index])
        if tokens and tokens + size > budget:
            return None
        groups[place].append(index)
        heapreplace(used, (tokens + size, place))
    return groups
