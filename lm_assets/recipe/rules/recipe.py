"""Applies every rule to a recipe."""

from collections.abc import Callable, Iterator

from lm_assets.recipe.rules import (
    Fault,
    agent,
    data,
    halving,
    images,
    model,
    objective,
    output,
    results,
    training,
)
from lm_assets.recipe.schema import Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    """Each key whose value cannot work beside the others, with the reason."""
    for section in (model, data, images, output, objective, agent, training, results, halving):
        yield from section.impossible(recipe)


def unused(recipe: Recipe, written: Callable[[str], bool]) -> Iterator[Fault]:
    """Each key that the recipe's file itself sets to no effect. Inherited keys may lie idle."""
    needs = [need for section in (model, data, objective, training) for need in section.needs(recipe)]
    for key, met, requirement in needs:
        if written(key) and not met:
            yield key, f"has no effect here: it needs {requirement}. Set that, or remove the key"
