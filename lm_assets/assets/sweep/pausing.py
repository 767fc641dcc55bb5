"""A variant's run as far as a rung: its model with `train.stop_at_step`, from which the run carries on."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

from lm_assets.assets.model.warm_start import budget_of
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Pending
from lm_assets.errors import UserError
from lm_assets.recipe.loader import drops_losers, load_recipe, recipe_names
from lm_assets.store.outputs import output_path, set_link
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_LINK = "paused"

Sizes = Callable[[Graph], Any]
"""Gives the metrics of a recipe's training set."""


class Paused(Graph):
    """All but its model is the whole run's, so that both train on the very same reference scores."""

    def __init__(self, whole: Graph, step: int) -> None:
        vars(self).update(vars(whole))
        train = whole.recipe.train
        train = replace(train, stop_at_step=step, keep_checkpoints=train.keep_checkpoints or 1)
        self.resolved, self._whole = copy(whole.resolved), whole
        self.recipe = self.resolved.recipe = replace(whole.recipe, train=train)
        self._model = self.kinds[self.recipe.result_asset].node(self)
        self._model.hidden = True

    def node(self, asset: str) -> Node:
        return self._model if asset == self.recipe.result_asset else self._whole.node(asset)


def model_of(graph: Graph) -> Node:
    return graph.node(graph.recipe.result_asset)


def stored_sizes(graph: Graph) -> Any:
    """Raises `Pending`."""
    if not (index := graph.node("training_set").stored()):
        raise Pending(graph.name)
    return index.metrics


def paused_at(graph: Graph, at: float, sizes: Sizes = stored_sizes) -> Paused:
    steps = budget_of(graph.resolved, sizes(graph)).steps
    step = max(1, int(at if at >= 1 else at * steps + 1e-9))
    if step >= steps:
        raise UserError(
            f"halving.at: `{graph.name}` ends at step {steps:,}, so it cannot pause at step {step:,}; "
            "lower that, or train for longer."
        )
    return Paused(graph, step)


def pauses(graph: Graph) -> list[Node]:
    """A variant's model at each of its sweep's rungs. There are none until its data is built."""
    project, names = graph.store.project, recipe_names(graph.store.project)
    if (sweep := names.get(graph.name)) and drops_losers(project, sweep):
        with suppress(Pending, UserError):  # The sweep's own build says what is wrong.
            halving, count = load_recipe(project, sweep).halving, [*names.values()].count(sweep)
            assert halving
            return [model_of(paused_at(graph, at)) for at, _ in halving.rungs(count)]
    return []


def mark_pause(store: Store, variant: str, model: Result | None) -> None:
    """As any output, the link keeps the model and its checkpoint from `gc`, whatever befalls the recipe."""
    link = output_path(store, variant, _LINK)
    if model:
        set_link(store, link, model)
    elif link.is_symlink():
        link.unlink()
