"""Rules for `halving`."""

import math
from collections.abc import Iterator
from itertools import pairwise

from lm_assets.recipe.rules import Fault
from lm_assets.recipe.schema import Halving, Recipe
from lm_assets.recipe.sweeps import varied_keys

INCOMPARABLE = "so the losses cannot be compared. Vary that in a sweep without `halving`"
_MAX_RUNGS = 8


def impossible(recipe: Recipe) -> Iterator[Fault]:
    if not recipe.halving:
        return
    if not recipe.sweep:
        yield "halving", "has no effect here: it needs a `sweep` in the same file. Add that, or remove it"
    elif not recipe.data.validation:
        yield "halving", "compares validation losses, and there are none; set `data.validation`"
    elif key := _changes_the_loss(recipe):
        yield "halving", f"the sweep varies `{key}`, {INCOMPARABLE}"
    elif recipe.retrain or "retrain" in recipe.sweep:
        yield "halving", "cannot be combined with `retrain`, which would finish every variant; keep one"
    else:
        yield from _rungs(recipe.halving, math.prod(map(len, recipe.sweep.values())))


def _changes_the_loss(recipe: Recipe) -> str | None:
    """Whether two models have one tokenizer is known only once their files are read."""
    scope = ["data", "objective", "model.tokenizer", "model.add_tokens"]
    if recipe.objective.uses_reference_scores:  # Its loss is measured from the starting model.
        scope += ["model", "adapter.start_from", *(["train.seed"] if recipe.model.init == "random" else [])]
    return next(iter(varied_keys(recipe.sweep, scope)), None)


def _rungs(halving: Halving, variants: int) -> Iterator[Fault]:
    at, keep = halving.at, halving.keep
    alike = all(0 < rung < 1 for rung in at) or all(rung >= 1 and rung % 1 == 0 for rung in at)
    if not (0 < len(at) <= _MAX_RUNGS and alike and all(a < b for a, b in pairwise(at))):
        yield "halving.at", f"must be 1 to {_MAX_RUNGS} rising steps, such as [10, 25], or shares below 1"
    elif keep and len(keep) != len(at):
        yield "halving.keep", f"must have one count for each of the rungs in `halving.at`, {list(at)}"
    elif keep and not all(a > b for a, b in pairwise([variants, *keep, 0])):
        yield "halving.keep", f"must fall at each rung, from below the {variants} variants to no less than 1"
    elif not halving.rungs(variants):
        yield "halving", "would drop none of so few variants; list more values, or set `halving.keep`"
