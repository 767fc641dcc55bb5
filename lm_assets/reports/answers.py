"""A model's worst answers, and those that got worse or better, from what its evaluation stored."""

from dataclasses import replace
from typing import Any

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.errors import UserError
from lm_assets.registry.evaluations import Evaluations
from lm_assets.registry.references import find_model
from lm_assets.store.result import Result
from lm_assets.store.store import Store


def answers(store: Store, ref: str, against: str | None, limit: int) -> list[dict[str, Any]]:
    """One review for each entry of the evaluation that both models have."""
    evaluations = Evaluations(store)

    def evaluation_of(name: str, model: Result) -> StoredEvaluation:
        if evaluation := evaluations.of(name, model):
            return evaluation
        raise UserError(
            f"`{name}` has no stored evaluation. Run `lm-assets build evaluation` with the recipe and "
            "data that give this model; it is not trained again."
        )

    model = find_model(store, ref)
    ours = replace(evaluation_of(ref, model), model_folder=model.path)
    theirs = evaluation_of(against, find_model(store, against)) if against else None
    if not ours.labels:
        raise UserError(
            f"`{ref}` was scored on harness tasks alone; their answers are in"
            f" {store.shown(ours.result.path)}."
        )
    if theirs and not set(ours.labels) & set(theirs.labels):
        raise UserError(
            f"`{ref}` was scored on {', '.join(ours.labels)}, and `{against}` was not. "
            "Entries of `evaluation` are matched by `name`, so give them the same one."
        )
    return [
        ours.review(label, theirs, limit) for label in ours.labels if not theirs or label in theirs.labels
    ]
