"""What was stored about several models, side by side, and what changed from the first to each other."""

from dataclasses import dataclass

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.assets.sweep.side_by_side import Compared, side_by_side
from lm_assets.errors import UserError
from lm_assets.recipe.loader import variant_names
from lm_assets.registry.evaluations import Evaluations
from lm_assets.registry.references import find_model, recipe_models
from lm_assets.reports.data_changes import DataHistory
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Changes:
    """From the first model to another."""

    data_changes: list[str]
    answer_changes: dict[str, dict[str, int]]
    """For each entry of the evaluation that both have, how many rows are better and worse."""


def compare(store: Store, named: list[str]) -> list[tuple[Compared, Changes]]:
    """Takes recipes, tags and fingerprints. A sweep's name stands for its variants that are built."""
    built, refs = list(recipe_models(store)), []
    for name in named:
        refs += [own for own in variant_names(store.project, name) if own in built] or [name]
    if not (models := {ref: find_model(store, ref) for ref in refs or built}):
        raise UserError("No model has been trained yet, so there is nothing to compare.")
    evaluations, history = Evaluations(store), DataHistory(store)
    scored = [evaluations.of(ref, model) for ref, model in models.items()]
    data = [history.training_set(ref, model) for ref, model in models.items()]
    manifests = (own.result.manifest if own else None for own in scored)
    compared = side_by_side(store, zip(models, models.values(), manifests, strict=True))
    changes = [Changes([], {})] + [
        Changes([*history.changes(data[0], training_set)], _tallies(evaluation, scored[0]))
        for training_set, evaluation in zip(data[1:], scored[1:], strict=True)
    ]
    return list(zip(compared, changes, strict=True))


def _tallies(new: StoredEvaluation | None, old: StoredEvaluation | None) -> dict[str, dict[str, int]]:
    if not (new and old):
        return {}
    return {label: new.review(label, old, 0)["counts"] for label in new.labels if label in old.labels}
