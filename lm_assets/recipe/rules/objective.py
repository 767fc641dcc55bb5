"""Rules for `objective`."""

from collections.abc import Iterator

from lm_assets.recipe.rules.faults import Fault, Need
from lm_assets.recipe.schema import Recipe

# Pairs and thumbs are conversations whose answers are the targets, and dropout would blur their comparison.
_SUPERVISED_ONLY = ("data.train_on", "data.packing", "data.min_window", "data.attention", "adapter.dropout")


def impossible(recipe: Recipe) -> Iterator[Fault]:
    objective = recipe.objective
    if objective.compares and objective.beta == 0:
        yield "objective.beta", f"must be above 0 for `{objective.type}`"


def needs(recipe: Recipe) -> Iterator[Need]:
    objective = recipe.objective
    yield "objective.beta", objective.type != "sft", "another `objective.type`, such as `dpo`"
    yield "objective.gamma", objective.type == "simpo", "`objective.type: simpo`"
    for key in ("desirable_weight", "undesirable_weight"):
        yield f"objective.{key}", objective.type == "kto", "`objective.type: kto`"
    for key in (*_SUPERVISED_ONLY, "data.separator"):
        yield key, not objective.compares, "`objective.type: sft`"
