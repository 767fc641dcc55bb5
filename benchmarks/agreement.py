"""Checks that two trainers did the same work, by the losses and gradient norms of their steps."""

from collections.abc import Callable

import numpy as np
from turns import Work

TOLERANCE = {"fp32": 0.001, "bf16": 0.01}
PEER_DRIFT = 0.25
"""A peer that is further than this from its own results has done other work. bf16 moves TRL's DPO by 18%."""


def distance(runs: list[Work], references: list[Work], figure: str) -> float:
    """The largest relative difference at any step, between any run and any reference. NaN if one has NaN."""
    pairs = [list(zip(run[figure], other[figure], strict=True)) for run in runs for other in references]
    values, wanted = np.concatenate(pairs).T
    return float(np.max(np.abs(values / wanted - 1)))


def judge(
    work: Work, figure: str, ours: list[Work], theirs: list[Work], in_fp32: Callable[[], list[Work]]
) -> tuple[bool, str]:
    """Whether our runs agree with the peer's, and a sentence that gives the distances.

    Rounding can move two correct bf16 runs apart, so each side is then judged by its distance from the peer
    in fp32. Ours must be within the tolerance, or the work's `rounding`, and the peer within `PEER_DRIFT`.
    """
    tolerance, apart = TOLERANCE[work["precision"]], distance(ours, theirs, figure)
    said = f"The {figure} differ by {apart:.2%} at most."
    if apart <= tolerance or work["precision"] == "fp32":
        return apart <= tolerance, said
    our_error, their_error = (distance(runs, in_fp32(), figure) for runs in (ours, theirs))
    said += f" From the peer's in fp32, ours differ by {our_error:.2%}, and its own by {their_error:.2%}."
    return our_error <= work.get("rounding", tolerance) and their_error <= PEER_DRIFT, said
