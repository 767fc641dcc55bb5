"""The defaults for supervised training of an adapter, which were chosen by experiment.

They depend on a recipe's other keys, so the schema cannot hold them.
"""

from typing import Any

from lm_assets.recipe.schema import Recipe

TUNED: dict[str, dict[str, Any]] = {
    "Train": {"learning_rate": "auto", "schedule": "linear", "warmup": 0.15, "betas": (0.6, 0.999)},
    "Eva": {"precondition": True, "tokens": 12288},
}


def is_tuned(recipe: Recipe) -> bool:
    return recipe.objective.type == "sft" and recipe.adapter is not None


def tuned_defaults(recipe: Recipe) -> dict[str, Any]:
    """The tuned defaults that apply to this recipe, as its sections."""
    assert recipe.adapter
    train = dict(TUNED["Train"])
    # A large share of the run would keep a longer one from carrying on.
    if recipe.train.schedule == "constant":
        del train["warmup"]
    return {"train": train, "adapter": {"eva": TUNED["Eva"] if recipe.adapter.can_precondition else {}}}
