"""Successive halving: which of a sweep's variants go on from each rung."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lm_assets.assets.sweep.pausing import Sizes, paused_at, stored_sizes
from lm_assets.engine.graph import Graph
from lm_assets.progress import Log
from lm_assets.recipe.schema import Halving


@dataclass(frozen=True)
class Standing:
    name: str
    rate: float
    loss: float
    base_loss: float


def survivors(ranked: list[Standing], keep: int) -> list[Standing]:
    """The best variants, including one with a higher rate than the leader's, which looks worse early on.

    That one takes the last place, provided that it has improved on the starting model.
    """
    kept = ranked[:keep]
    higher = next((run for run in ranked if run.rate > ranked[0].rate and run.loss < run.base_loss), None)
    return [*kept[:-1], higher] if higher and keep > 1 and higher not in kept else kept


def halve(
    variants: list[Graph],
    halving: Halving,
    train: Callable[[Graph], Mapping[str, Any] | None],
    log: Log,
    sizes: Sizes = stored_sizes,
) -> None:
    """`train` takes a variant to a rung or to its end, and gives its metrics, or None if it diverges.

    Decisions depend on nothing but those metrics and the variants' order, which settles ties.
    """
    graphs = {graph.name: graph for graph in variants}
    entered, dropped = list(graphs), list[str]()
    for at, keep in [*halving.rungs(len(graphs)), (None, 0)]:
        ranked: list[Standing] = []
        # Where all that went on diverge, the best that was dropped takes their place.
        while entered or (dropped and not ranked):
            graph = graphs[(entered or dropped).pop(0)]
            if metrics := train(paused_at(graph, at, sizes) if at else graph):
                given = graph.recipe.train.learning_rate
                rate = metrics.get("learning_rate", 0) if given == "auto" else given or 0
                ranked.append(Standing(graph.name, rate, metrics["val_loss"], metrics["base_val_loss"]))
        if not (at and ranked):
            return
        ranked.sort(key=lambda run: run.loss)
        kept = {run.name: run.loss for run in survivors(ranked, keep)}
        entered = [name for name in graphs if name in kept]
        dropped[:0] = [run.name for run in ranked if run.name not in kept]
        listed = ", ".join(f"{name} ({loss:.4f})" for name, loss in kept.items())
        log(f"At {rung_name(at)}, {len(kept):,} of {len(ranked):,} variants go on: {listed}.")


def rung_name(at: float) -> str:
    return f"step {at:,.0f}" if at >= 1 else f"{100 * at:g}% of the run"
