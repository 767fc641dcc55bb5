"""The rules behind `learning_rate: auto`. Nothing here imports torch.

The constants come from the best rates of short runs on small models. Changing one changes what a recipe
trains without changing its fingerprint, so a new rule needs a new value of the key.

An adapter's rate does not go by the size of the weights, since that gave DistilGPT2 about half its best rate.
"""

from lm_assets.data.dataset.order import Budget
from lm_assets.recipe.schema.objective import TYPES, Objective

PROBE_TOKENS, PROBE_BISECTIONS = 384, 5
"""The size of `noise_tolerance`'s probe. It takes two more forward passes than it has bisections."""

# An adapter's rate is this share of the noise that breaks the model, and full training's of a weight's size.
_OF_TOLERANCE, _OF_WEIGHT_SIZE = 1 / 23, 1 / 640
# Random weights have one size whatever the model, so there the rate goes by the hidden size.
_FROM_SCRATCH, _SCRATCH_WIDTH = 3e-3, 128
_MUON = 2
# A run is short while it has at most this many steps for each row of a batch.
_SHORT = 3
# Where the schedule does not go by the run's length, nor may the rate, or no longer run could carry on.
_OPEN_ENDED_STEPS = 200


def for_adapter(budget: Budget, objective: Objective, tolerance: float) -> float:
    usual = objective.usual_rate(with_adapter=True) / TYPES["sft"].adapter_rate
    return _finalised(budget, _OF_TOLERANCE * tolerance * usual * length_factor(budget))


def for_all_weights(budget: Budget, objective: Objective, weight_size: float) -> float:
    usual = objective.usual_rate(with_adapter=False) / TYPES["sft"].full_rate
    return _finalised(budget, _OF_WEIGHT_SIZE * weight_size * usual * length_factor(budget))


def from_scratch(budget: Budget, width: int) -> float:
    return _finalised(budget, _FROM_SCRATCH * min(_SCRATCH_WIDTH / width, 1) ** (2 / 3))


def length_factor(budget: Budget) -> float:
    """Many small batches add up more noise than a few large ones, and want a lower rate."""
    train = budget.train
    steps = budget.planned if train.rate_goes_by_length else _OPEN_ENDED_STEPS
    return min(_SHORT * train.batch_size / steps, 1) ** 0.25


def _finalised(budget: Budget, rate: float) -> float:
    """Scales a rate for the optimizer, and rounds it to a number that a user can copy into the recipe."""
    return float(f"{rate * (_MUON if budget.train.optimizer == 'muon' else 1):.1e}")
