"""Chooses a figure by which a sweep's variants can be compared."""

from collections.abc import Iterable
from typing import NamedTuple

from lm_assets.assets.sweep.side_by_side import Compared
from lm_assets.store.result import Result

_FROM_VALIDATION = {"val_reward": True, "val_loss": False, "val_accuracy": True}
"""In order of preference, each with whether higher is better."""


class Criterion(NamedTuple):
    column: str
    higher_is_better: bool


def criterion(models: list[Compared], evaluations: Iterable[Result], label: str | None) -> Criterion | None:
    """The score of that entry of `evaluation`, or else a figure from validation. It must suit all."""
    results = filter(None, (evaluation.metrics["results"].get(label) for evaluation in evaluations))
    scores = (
        Criterion(f"{label} {next(iter(result['scores']))}", result["higher_is_better"]) for result in results
    )
    for candidate in (*scores, *map(Criterion._make, _FROM_VALIDATION.items())):
        terms = {model.scored_on.get(candidate.column) for model in models}
        if len(terms) == 1 and None not in terms:
            return candidate
    return None
