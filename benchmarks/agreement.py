"""Checks that two trainers did the same work, by the losses and gradient norms of their steps."""

from collections.abc import Callable

import numpy as np
from turns import Work

TOLERANCE = {"fp32": 0.001, "bf16": 0.01}


def distance(runs: list[Work], references: list[Work], figure: str) -> float:
    """The largest relative difference at any step, between any run and any reference. NaN if one has NaN."""
    pairs = [list(zip(run[figure], other[figure], strict=True)) for run in runs for other in references]
    values, wanted = np.concatenate(pairs).T
    return float(np.max(np.abs(values / wanted - 1)))


def judge(
    figure: str, precision: str, ours: list[Work], timed: list[Work], peer_runs: Callable[[str], list[Work]]
) -> tuple[bool, str]:
    """Whether our runs agree with the peer's `timed` ones, and a sentence that gives the distances.

    Rounding can move two correct bf16 runs apart. Each is then measured against the peer in fp32, and ours
    must be within the tolerance of that, or no further from it than the peer's own bf16 run is. `peer_runs`
    gives the peer's runs in a precision.
    """
    tolerance, apart = TOLERANCE[precision], distance(ours, timed, figure)
    said = f"The {figure} differ by {apart:.2%} at most."
    if apart <= tolerance or precision == "fp32":
        return apart <= tolerance, said
    exact = peer_runs("fp32")
    our_error, their_error = distance(ours, exact, figure), distance(peer_runs(precision), exact, figure)
    said += f" From the peer's in fp32, ours differ by {our_error:.2%}, and its own by {their_error:.2%}."
    return our_error <= max(tolerance, their_error), said
