"""A variant's run as far as a rung: its recipe with `train.stop_at_step`, from which the run carries on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lm_assets.assets.model.warm_start import budget_of
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Pending
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe.loader import drops_losers, load_recipe, recipe_names

Sizes = Callable[[Graph], Any]
"""Gives the metrics of a recipe's training set."""


def model_of(graph: Graph) -> Node:
    return graph.node(graph.recipe.result_asset)


def stored_sizes(graph: Graph) -> Any:
    """Raises `Pending`."""
    if not (index := graph.node("training_set").stored()):
        raise Pending(graph.name)
    return index.metrics


def paused_at(variant: Graph, at: float, sizes: Sizes = stored_sizes) -> Graph:
    """It shares every node but its model with the variant, so both train on the same reference scores."""
    recipe, steps = variant.recipe, budget_of(variant.resolved, sizes(variant)).steps
    step = max(1, int(at if at >= 1 else at * steps + 1e-9))
    if step >= steps:
        raise UserError(
            f"halving.at: `{variant.name}` ends at step {steps:,}, so it cannot pause at step {step:,}; "
            "lower that, or train for longer."
        )
    train = replace(recipe.train, stop_at_step=step, keep_checkpoints=recipe.train.keep_checkpoints or 1)
    lineage = [replace(recipe, train=train), *variant.resolved.lineage[1:]]
    paused = Graph(
        ResolvedRecipe(variant.store, variant.name, lineage),
        variant.kinds.values(),
        given=lambda asset: None if asset == recipe.result_asset else variant.node(asset),
    )
    model_of(paused).hidden = True
    return paused


def pauses(graph: Graph) -> list[Node]:
    """A variant's model at each of its sweep's rungs. There are none until its data is built."""
    project, names = graph.store.project, recipe_names(graph.store.project)
    if (sweep := names.get(graph.name)) and drops_losers(project, sweep):
        with suppress(Pending, UserError):  # The sweep's build says what is wrong.
            halving, count = load_recipe(project, sweep).halving, [*names.values()].count(sweep)
            assert halving
            return [model_of(paused_at(graph, at)) for at, _ in halving.rungs(count)]
    return []
