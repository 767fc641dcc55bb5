"""Trains the variants of a sweep with `halving`, and stores how far each came."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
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


class VariantOutcome(TypedDict):
    outcome: Literal["finished", "dropped", "diverged"]
    step: int
    asset: str
    fingerprint: str | None
    """Its model at the last rung that it reached. None if it diverged before the first."""


class RaceMetrics(TypedDict):
    fates: dict[str, VariantOutcome]


class Race(Kind[RaceMetrics]):
    name = "halving"
    gpu = True

    def node(self, graph: Nodes, variants: list[Graph], halving: Halving) -> Node:
        rungs = halving.rungs(len(variants))
        settings = {"order": [variant.name for variant in variants], "rungs": list(map(list, rungs))}
        _require_same(variants, attrgetter("resolved.tokenizer.inputs"), "tokenizer or chat template")

        def resolve(result_of: ResultOf, log: Log) -> Node:
            """Its inputs name every model that it may need, so `gc` keeps those that it did."""
            _require_same(variants, lambda variant: variant.node("training_set").content, "tokens")
            if not stored_sizes(variants[0])["validation_examples"]:
                raise UserError("halving: no row is held out to compare by; raise `data.validation`.")
            runs = {v.name: [*(paused_at(v, at) for at, _ in rungs), v] for v in variants}
            models = {name: [model_of(run).fingerprint for run in runs[name]] for name in runs}
            outcomes: dict[str, VariantOutcome] = {}
            node = self.hidden_node(graph, lambda work: {"fates": outcomes}, {"models": models}, settings)
            if not node.stored():
                halve(variants, halving, partial(_train, outcomes, result_of, log), log)
                if not any(entry["outcome"] == "finished" for entry in outcomes.values()):
                    advice = "Lower `train.learning_rate`, or set `train.precision: fp32`."
                    raise UserError(f"Every variant diverged. {advice}")
            return node

        needs = [need for variant in variants for need in model_of(variant).needs]
        return DeferredNode(self, graph, settings, {}, resolver=resolve, hidden=True, waits_for=needs)


def diverged_at(model: Node) -> int | None:
    """The step, where a sweep has seen this run diverge."""
    return None if model.pending or model.stored() else (model.store.note(_note(model)) or {}).get("step")


def _require_same(variants: list[Graph], identify: Callable[[Graph], Any], what: str) -> None:
    first = variants[0]
    if other := next((variant for variant in variants if identify(variant) != identify(first)), None):
        raise UserError(f"halving: `{first.name}` and `{other.name}` differ in {what}, {INCOMPARABLE}.")


def _train(outcomes: dict[str, VariantOutcome], result_of: ResultOf, log: Log, run: Graph) -> Any:
    """Takes a variant to a rung or to its end, and adds it to `outcomes`. Returns its metrics, or None."""
    model, name = model_of(run), run.name
    if not (step := diverged_at(model)):
        if model.hidden and not model.stored():
            log(f"{name} will pause at step {run.recipe.train.stop_at_step:,}.")
        try:
            metrics = result_of(model).metrics
        except Diverged as error:
            run.store.set_note(_note(model), {"step": (step := error.step)})
    entry = partial(VariantOutcome, asset=model.asset)
    if step:
        log(f"{name} diverged at step {step:,}, and is dropped.")
        earlier = outcomes[name]["fingerprint"] if name in outcomes else None
        outcomes[name] = entry(outcome="diverged", step=step, fingerprint=earlier)
        return None
    outcome: Any = "dropped" if model.hidden else "finished"
    outcomes[name] = entry(outcome=outcome, step=metrics["steps"], fingerprint=model.fingerprint)
    return metrics


def _note(model: Node) -> str:
    return f"runs/{model.fingerprint}/diverged"
