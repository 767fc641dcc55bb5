"""How well confidences say which answers are right, and the scaling that makes them say it."""

from collections.abc import Sequence

import numpy as np

from lm_assets.data.output.spec import Calibration, log_odds

BINS = 15
_PRIOR = np.array([1.0, 1.0])
"""The weight that pulls the slope to 1 and the intercept to 0, so that a few rows move neither far."""
_LEAST_SLOPE = 0.01
_ROUNDS = 2_000


def fit_calibration(log_probabilities: Sequence[float], right: Sequence[bool]) -> Calibration:
    """Logistic regression of being right on the log-odds of the model's probability."""
    inputs = np.array([[log_odds(value), 1.0] for value in log_probabilities]).reshape(-1, 2)
    hits = np.array(right, float)
    weights = start = np.array([1.0, 0.0])
    # The curvature is never more than this, so each step lowers the loss, which Newton's might not.
    bound = np.linalg.inv(inputs.T @ inputs / 4 + np.diag(_PRIOR))
    for _ in range(_ROUNDS):
        errors = (1 + np.tanh(inputs @ weights / 2)) / 2 - hits
        weights = weights - bound @ (inputs.T @ errors + _PRIOR * (weights - start))
        weights[0] = max(weights[0], _LEAST_SLOPE)  # A likelier label never gets a lower confidence.
    return Calibration(round(float(weights[0]), 6), round(float(weights[1]), 6), len(right))


def calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in equal bins."""
    gaps = np.subtract(confidences, np.array(right, float))
    return float(np.abs(np.bincount(_bins(confidences), gaps, BINS)).sum() / len(gaps))


def reliability(confidences: Sequence[float], right: Sequence[bool]) -> list[dict[str, float]]:
    """For each bin that has rows: their number, mean confidence and accuracy."""
    bins, sure, hits = _bins(confidences), np.array(confidences), np.array(right, float)
    return [
        {
            "rows": int(rows.sum()),
            "confidence": float(sure[rows].mean()),
            "accuracy": float(hits[rows].mean()),
        }
        for rows in (bins == at for at in np.unique(bins))
    ]


def _bins(confidences: Sequence[float]) -> np.ndarray:
    return np.minimum((np.array(confidences) * BINS).astype(int), BINS - 1)
