"""Trains the variants of a sweep with `halving`, and stores how far each came."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypedDict

from lm_assets.assets.sweep.halving import halve
from lm_assets.assets.sweep.pausing import model_of, paused_at, stored_sizes
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Kind, Node, Nodes, ResultOf
from lm_assets.errors import Diverged, UserError
from lm_assets.progress import Log
from lm_assets.recipe.rules.halving import INCOMPARABLE
from lm_assets.recipe.schema import Halving


class Fate(TypedDict):
    outcome: Literal["finished", "dropped", "diverged"]
    step: int
    asset: str
    fingerprint: str | None
    """Of its model as far as it came. One that diverges before the first rung has none."""


class RaceMetrics(TypedDict):
    fates: dict[str, Fate]


class Race(Kind[RaceMetrics]):
    name = "halving"
    gpu = True

    def node(self, graph: Nodes, variants: list[Graph], halving: Halving) -> Node:
        rungs = halving.rungs(len(variants))
        settings = {"order": [variant.name for variant in variants], "rungs": list(map(list, rungs))}
        _require_same(
            variants, lambda variant: variant.resolved.tokenizer.inputs, "tokenizer or chat template"
        )

        def resolve(result_of: ResultOf, log: Log) -> Node:
            """Its inputs name every model that it may need, so `gc` keeps those that it did."""
            _require_same(variants, lambda variant: variant.node("training_set").content, "tokens")
            if not stored_sizes(variants[0])["validation_examples"]:
                raise UserError("halving: no row is held out to compare by; raise `data.validation`.")
            legs = {v.name: [*(paused_at(v, at) for at, _ in rungs), v] for v in variants}
            models = {name: [model_of(leg).fingerprint for leg in legs[name]] for name in legs}
            fates: dict[str, Fate] = {}
            node = self.hidden_node(graph, lambda work: {"fates": fates}, {"models": models}, settings)
            if not node.stored():
                halve(variants, halving, partial(_train, fates, result_of, log), log)
                if not any(fate["outcome"] == "finished" for fate in fates.values()):
                    advice = "Lower `train.learning_rate`, or set `train.precision: fp32`."
                    raise UserError(f"Every variant diverged. {advice}")
            return node

        needs = [need for variant in variants for need in model_of(variant).needs]
        return DeferredNode(self, graph, settings, {}, resolve, hidden=True, waits_for=needs)


def diverged_at(model: Node) -> int | None:
    """The step, where a sweep has seen this run diverge."""
    return None if model.pending or model.stored() else (model.store.note(_note(model)) or {}).get("step")


def _require_same(variants: list[Graph], identify: Callable[[Graph], Any], what: str) -> None:
    first = variants[0]
    if other := next((variant for variant in variants if identify(variant) != identify(first)), None):
        raise UserError(f"halving: `{first.name}` and `{other.name}` differ in {what}, {INCOMPARABLE}.")


def _train(fates: dict[str, Fate], result_of: ResultOf, log: Log, leg: Graph) -> dict[str, Any] | None:
    """Takes a variant to a rung or to its end, and notes its fate. Returns its metrics unless it diverges."""
    model = model_of(leg)
    paused = model.hidden
    if not (step := diverged_at(model)):
        if paused and not model.stored():
            log(f"{leg.name} will pause at step {leg.recipe.train.stop_at_step:,}.")
        try:
            result = result_of(model)
        except Diverged as error:
            leg.store.set_note(_note(model), {"step": (step := error.step)})
    if step:
        log(f"{leg.name} diverged at step {step:,}, and is dropped.")
        earlier = fates[leg.name]["fingerprint"] if leg.name in fates else None
        fates[leg.name] = Fate(outcome="diverged", step=step, asset=model.asset, fingerprint=earlier)
        return None
    outcome: Any = "dropped" if paused else "finished"
    steps = result.metrics["steps"]
    fates[leg.name] = Fate(outcome=outcome, step=steps, asset=model.asset, fingerprint=result.fingerprint)
    return result.metrics


def _note(model: Node) -> str:
    return f"runs/{model.fingerprint}/diverged"
