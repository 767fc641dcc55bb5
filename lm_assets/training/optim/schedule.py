"""The steps' learning rates, and which steps are validated or kept. Nothing here imports torch."""

import math

from lm_assets.data.dataset.order import Budget


def learning_rate(budget: Budget, step: int, peak: float) -> float:
    """Steps count from 1. Warmup reaches the peak on its last step, so no step is wasted at zero."""
    train, stable = budget.train, _stable_until(budget)
    floor = train.min_learning_rate
    if step <= budget.warmup:
        return peak * step / budget.warmup
    if step <= stable:
        return peak
    progress = (step - 1 - stable) / (budget.planned - stable)
    left = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return floor + (peak - floor) * left.get(train.schedule, 1 - progress)


def validated_steps(budget: Budget) -> range:
    """The steps that `validate_every` asks for. The last step is validated too."""
    every = budget.interval(budget.train.validate_every) if budget.train.validate_every else budget.steps + 1
    return range(every, budget.steps + 1, every)


def branching_step(budget: Budget, adapter: bool) -> int | None:
    """The last step that a longer run would share, where its checkpoint is to outlive the run.

    Without an adapter a checkpoint is three times the model's size, so at a constant rate it is opt-in.
    """
    train = budget.train
    if train.stop_at_step and train.keep_checkpoints:
        return budget.steps
    if train.schedule == "wsd":
        return min(_stable_until(budget), budget.full_steps)
    return budget.full_steps if train.schedule == "constant" and (adapter or train.keep_checkpoints) else None


def _stable_until(budget: Budget) -> int:
    if budget.train.schedule != "wsd":
        return budget.warmup
    return max(budget.warmup, budget.planned - budget.in_steps(budget.train.decay))
