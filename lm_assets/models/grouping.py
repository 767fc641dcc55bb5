"""Divides rows among processes and micro-batches."""

from heapq import heapreplace
from typing import NamedTuple

from lm_assets.models.prefix_trees import LEAST_SAVING, Rows, distinct_tokens, tree_groups, worth_sharing


class Division(NamedTuple):
    shares: list[list[list[int]]]
    """Each process's micro-batches, as indices of rows."""
    trees: bool
    computed_tokens: int


def in_trees(rows: Rows, budget: int, processes: int, free_trunk: bool) -> Division | None:
    """None where that would save little."""
    if not worth_sharing(rows):
        return None
    shares = tree_groups(rows, budget, processes, free_trunk)
    groups = (group for share in shares for group in share)
    computed = sum(distinct_tokens([segment for at in group for segment in rows[at]]) for group in groups)
    tokens = sum(len(segment.ids) for row in rows for segment in row)
    return Division(shares, True, computed) if computed < (1 - LEAST_SAVING) * tokens else None


def whole(rows: Rows, budget: int, processes: int, packed: bool) -> Division:
    lengths = [[len(segment.ids) for segment in row] for row in rows]
    ordered = sorted(range(len(rows)), key=lambda index: -sum(lengths[index]))
    shares = [_first_fit(ordered[first::processes], lengths, budget, packed) for first in range(processes)]
    return Division(shares, False, sum(map(sum, lengths)))


def _first_fit(ordered: list[int], lengths: list[list[int]], budget: int, packed: bool) -> list[list[int]]:
    """Longest first, then evened out if that fits too. A row over the budget goes alone."""
    groups: list[list[int]] = []
    held: list[list[int]] = []
    for index in ordered:
        for members, sequences in zip(groups, held, strict=True):
            joined = sequences + lengths[index]
            if (sum(joined) if packed else len(joined) * max(joined)) <= budget:
                members.append(index)
                sequences += lengths[index]
                break
        else:
            groups.append([index])
            held.append(list(lengths[index]))
    return (packed and _evenly(ordered, lengths, len(groups), budget)) or groups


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
