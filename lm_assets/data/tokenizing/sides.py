"""The two sides of a preference, as tokens."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

NEVER = 2**31 - 1


class Side(IntEnum):
    """A thumbs-up is chosen, and a thumbs-down rejected. These numbers are stored."""

    NONE = 0
    CHOSEN = 1
    REJECTED = 2


def least_length(sides: Sequence[Side], sequences: Sequence[tuple[NDArray, Any]]) -> int:
    """The shortest cut that leaves each side a target, and a pair's two sides unequal in their targets."""
    targets = [np.where(mask, ids.astype(np.int64), -1) for ids, mask in sequences]
    answers = [
        [sequence for sequence, of_side in zip(targets, sides, strict=True) if of_side == side]
        for side in dict.fromkeys(sides)
    ]
    nothing = np.empty(0, np.int64)
    lengths = [min(_length_to_differ(sequence, nothing) for sequence in answer) for answer in answers]
    if len(answers) == 2:
        lengths.append(min(_length_to_differ(*both) for both in zip_longest(*answers, fillvalue=nothing)))
    return max(lengths)


def _length_to_differ(one: NDArray, other: NDArray) -> int:
    """How many tokens it takes for the two to differ. -1 stands for a token that is no target."""
    both = np.full((2, max(len(one), len(other))), -1)
    both[0, : len(one)], both[1, : len(other)] = one, other
    differing = np.flatnonzero(both[0, 1:] != both[1, 1:])
    return int(differing[0]) + 2 if len(differing) else NEVER
