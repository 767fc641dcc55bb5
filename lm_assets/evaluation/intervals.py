"""Scores with 95% confidence intervals, over the examples that were asked."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Z = 1.959964
_RESAMPLES = 1000

Score = dict[str, Any]
"""`value`, `low` and `high`. One example gives no interval, and then those two are None."""


def around(value: float, error: float | None) -> Score:
    low, high = (None, None) if error is None else (value - Z * error, value + Z * error)
    return {"value": value, "low": low, "high": high}


def proportion(right: Sequence[float]) -> Score:
    """Wilson's interval, which is still valid at 0% and 100%."""
    count, share = len(right), sum(right) / len(right)
    middle, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    margin = Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    low, high = (middle - margin) / scale, (middle + margin) / scale
    return {"value": share, "low": max(low, 0), "high": min(high, 1)}


def ratio(totals: Sequence[float], sizes: Sequence[float]) -> Score:
    """The sum of `totals` over that of `sizes`. The interval treats each example as one sample."""
    tops, bottoms, count = np.array(totals, float), np.array(sizes, float), len(totals)
    value = float(tops.sum() / bottoms.sum())
    if count < 2:
        return around(value, None)
    spread = np.square(tops - value * bottoms).sum() * count / (count - 1)
    return around(value, float(np.sqrt(spread) / bottoms.sum()))


def mean(values: Sequence[float], bounded: bool) -> Score:
    """`bounded` says that every score lies from 0 to 1, and so must the interval."""
    if set(values) <= {0, 1}:  # The normal interval would have no width where they are all alike.
        return proportion(values)
    score = ratio(values, [1] * len(values))
    return _clipped(score, 0, 1) if bounded else score


def paired_change(changes: Sequence[float], sizes: Sequence[float] | None = None) -> Score:
    """The mean of each example's change of score, or with `sizes`, their `ratio`.

    Where every score changed by -1, 0 or 1, the scores are proportions, and the interval lies from -1 to 1.
    """
    score = ratio(changes, sizes or [1] * len(changes))
    return _clipped(score, -1, 1) if set(changes) <= {-1, 0, 1} else score


def _clipped(score: Score, least: float, most: float) -> Score:
    return {key: bound and min(max(bound, least), most) for key, bound in score.items()}


def bootstrap(figures: Callable[[np.ndarray], list[float]], count: int) -> list[Score]:
    """Percentile intervals for the figures that a function computes from a sample of row numbers."""
    values, draws = figures(np.arange(count)), np.random.default_rng(0)
    if count < 2:
        return [around(value, None) for value in values]
    resampled = [figures(draws.integers(count, size=count)) for _ in range(_RESAMPLES)]
    lows, highs = np.percentile(resampled, [2.5, 97.5], axis=0).tolist()
    return [
        {"value": value, "low": min(low, value), "high": max(high, value)}
        for value, low, high in zip(values, lows, highs, strict=True)
    ]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
