"""Finds the leading tokens that sequences have in common, and keeps such sequences together.

In sorted order, a sequence has no more in common with any before it than with the one just before. So a tree
is its sorted sequences, each without the tokens that the one before it begins with.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from lm_assets.data.dataset.index import Segment

Rows = Sequence[Sequence[Segment]]

# Trees copy keys and values, which is repaid once they save this share of the tokens.
LEAST_SAVING = 0.05
# A shorter prefix is taken for a template's opening, and is worth a tree only where it saves this much.
_SHORT_PREFIX, _LEAST_SHORT_SAVING = 64, 0.25


def branches(segments: Sequence[Segment]) -> Iterator[tuple[int, int]]:
    """Each segment's index, in sorted order, and how many leading tokens it shares with the one before."""
    before = np.zeros(0, np.int64)
    keyed = [segment.keyed_ids for segment in segments]
    for index in sorted(range(len(segments)), key=lambda at: keyed[at].astype(np.int64).tobytes()):
        ids = keyed[index]
        length = min(len(ids), len(before))
        differing = np.flatnonzero(ids[:length] != before[:length])
        yield index, int(differing[0]) if len(differing) else length
        before = ids


def distinct_tokens(segments: Sequence[Segment]) -> int:
    return sum(len(segments[index].ids) - shared for index, shared in branches(segments))


def worth_sharing(rows: Rows) -> bool:
    segments = [segment for row in rows for segment in row]
    tokens, savings = sum(len(s.ids) for s in segments), [shared for _, shared in branches(segments)]
    if len(segments) > len(rows):  # The sequences of one row share a prompt, however short.
        return sum(savings) > LEAST_SAVING * tokens
    long = sum(shared for shared in savings if shared >= _SHORT_PREFIX)
    return long > LEAST_SAVING * tokens or sum(savings) > _LEAST_SHORT_SAVING * tokens


def tree_groups(
    rows: Rows, budget: int, processes: int, free_trunk: bool, streams: int = 1
) -> list[list[list[int]]]:
    """Each process's micro-batches, as indices of rows. Each is a run of sorted rows, of similar cost.

    With `free_trunk`, the tokens that all the rows of a micro-batch begin with are outside its budget.
    """
    overlaps = dict(branches([row[0] for row in rows]))
    sizes = [distinct_tokens(row) for row in rows]

    def runs(order: list[int], limit: int, free: bool) -> list[list[int]]:
        groups: list[list[int]] = []
        used = trunk = 0
        for index in order:
            used, trunk = used + sizes[index] - overlaps[index], min(trunk, overlaps[index])
            if groups and used - trunk * free <= limit:
                groups[-1].append(index)
            else:
                groups.append([index])
                used = trunk = sizes[index]
        return groups

    def evenly(order: list[int], count: int, most: int, free: bool) -> list[list[int]]:
        limit = bisect_left(range(most), True, key=lambda limit: len(runs(order, limit, free)) <= count)
        return runs(order, limit, free)

    shares = evenly(list(overlaps), processes, sum(sizes), False)
    counts = (len(runs(share, budget, free_trunk)) for share in shares)
    groups = [
        evenly(share, count + -count % streams, budget, free_trunk)
        for share, count in zip(shares, counts, strict=True)
    ]
    return groups + [[] for _ in range(processes - len(groups))]
