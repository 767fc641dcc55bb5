"""The figures of `metric: labels`."""

from collections import Counter
from typing import Any

import numpy as np

from lm_assets.data.output.spec import label_key
from lm_assets.evaluation.calibration import calibration_error, reliability
from lm_assets.evaluation.intervals import Score, around, bootstrap

_CONFUSIONS = 10


def label_figures(rows: list[dict[str, Any]], sides: tuple[str, str]) -> dict[str, Any]:
    """The `scores` besides accuracy, and the trained model's figures for each label."""
    base, trained = sides
    names: dict[str, str] = {}

    def named(text: str | None) -> str:
        return names.setdefault(label_key(text or ""), text or "")

    wanted = [named(row["reference"]) for row in rows]
    given = {side: [named(row[side]["answer"]) for row in rows] for side in sides}
    numbers = {name: at for at, name in enumerate(names.values())}
    truth, *guesses = (np.array([numbers[name] for name in column]) for column in (wanted, *given.values()))

    def macro_f1(sample: np.ndarray) -> list[float]:
        before, after = (_macro_f1(truth[sample], guess[sample]) for guess in guesses)
        return [before, after, after - before]

    scores = {"macro_f1": dict(zip((*sides, "change"), bootstrap(macro_f1, len(rows)), strict=True))}
    mistakes = Counter(pair for pair in zip(wanted, given[trained], strict=True) if pair[0] != pair[1])
    figures: dict[str, Any] = {
        "scores": scores,
        "labels": _by_label(wanted, given[trained]),
        "confusions": [
            {"reference": reference, "answer": answer, "rows": count}
            for (reference, answer), count in mistakes.most_common(_CONFUSIONS)
        ],
    }
    sure = {side: [row[side] for row in rows if "confidence" in row[side]] for side in (base, trained)}
    if all(sure.values()):
        pairs = {
            s: ([one["confidence"] for one in sure[s]], [one["right"] for one in sure[s]]) for s in sides
        }
        errors: dict[str, Score] = {side: around(calibration_error(*pairs[side]), None) for side in sides}
        scores["calibration_error"], figures["reliability"] = errors, reliability(*pairs[trained])
    return figures


def _macro_f1(truth: np.ndarray, guess: np.ndarray) -> float:
    """The mean F1 of the labels that are some row's reference or answer."""
    size = max(truth.max(), guess.max()) + 1
    counts = np.bincount(truth, minlength=size) + np.bincount(guess, minlength=size)
    hits = np.bincount(truth[truth == guess], minlength=size)
    return float((2 * hits[counts > 0] / counts[counts > 0]).mean())


def _by_label(wanted: list[str], given: list[str]) -> dict[str, dict[str, float]]:
    support, predicted = Counter(wanted), Counter(given)
    hits = Counter(label for label, answer in zip(wanted, given, strict=True) if label == answer)
    return {
        label: {
            "precision": hits[label] / max(predicted[label], 1),
            "recall": hits[label] / support[label],
            "f1": 2 * hits[label] / (support[label] + predicted[label]),
            "support": support[label],
        }
        for label in sorted(support)
    }
