"""Trains the variants of a sweep with `halving`, and stores how far each came."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypedDict

from lm_assets.assets.sweep.halving import halve
from lm_assets.assets.sweep.pausing import Paused, mark_pause, model_of, paused_at, stored_sizes
from lm_assets.engine.graph import Graph
from lm_assets.engine.late_node import LateNode
from lm_assets.engine.node import Node
from lm_assets.errors import Diverged, UserError
from lm_assets.progress import Log
from lm_assets.recipe.rules.halving import INCOMPARABLE
from lm_assets.recipe.schema import Halving
from lm_assets.store.result import Result

Ensure = Callable[[Node], Result]


class Fate(TypedDict):
    outcome: Literal["finished", "dropped", "diverged"]
    step: int
    asset: str
    fingerprint: str | None
    """Of its model as far as it came. One that diverges before the first rung has none."""


def compared_nodes(variant: Graph) -> dict[str, Node]:
    """What a variant is compared by, once it is finished."""
    scores = {"scores": variant.node("evaluation")} if variant.recipe.evaluation else {}
    return {"model": model_of(variant), **scores}


def diverged_at(model: Node) -> int | None:
    """The step, where a sweep has seen this run diverge."""
    return None if model.pending or model.stored() else (model.store.note(_note(model)) or {}).get("step")


class Race:
    """Its `node` has each variant's `Fate` under the metric `fates`."""

    def __init__(self, sweep: Node, variants: list[Graph], halving: Halving) -> None:
        self.variants, self.halving, self.store = variants, halving, sweep.store
        self._fates: dict[str, Fate] = {}
        self._rungs = halving.rungs(len(variants))
        self._refuse_other(lambda own: own.resolved.tokenizer.inputs, "tokenizer or chat template")
        self._outline = replace(
            sweep,
            asset="halving",
            settings={"order": [own.name for own in variants], "rungs": list(map(list, self._rungs))},
            build=lambda work: {"fates": self._fates},
            waits_for=[need for own in variants for need in model_of(own).needs],
            steer=self._steer,
            hidden=True,
            gpu=True,
        )
        self.node = LateNode(self._outline, self._resolve)

    def _resolve(self) -> Node:
        """Its inputs name every model that it may need, so `gc` keeps those that it did."""
        self._refuse_other(lambda own: own.node("training_set").content, "tokens")
        if not stored_sizes(self.variants[0])["validation_examples"]:
            raise UserError("halving: no row is held out to compare by; raise `data.validation`.")
        legs = {own.name: [*(paused_at(own, at) for at, _ in self._rungs), own] for own in self.variants}
        models = {name: [model_of(leg).fingerprint for leg in own] for name, own in legs.items()}
        return replace(self._outline, inputs={"models": models})

    def _refuse_other(self, identify: Callable[[Graph], Any], what: str) -> None:
        first = self.variants[0]
        if other := next((own for own in self.variants if identify(own) != identify(first)), None):
            raise UserError(f"halving: `{first.name}` and `{other.name}` differ in {what}, {INCOMPARABLE}.")

    def _steer(self, ensure: Ensure, log: Log) -> None:
        if stored := self.node.stored():
            self._fates = stored.metrics["fates"]
        else:
            halve(self.variants, self.halving, lambda leg: self._train(leg, ensure, log), log)
        if not (finished := [own for own in self.variants if self._fates[own.name]["outcome"] == "finished"]):
            raise UserError(
                "Every variant diverged. Lower `train.learning_rate`, or set `train.precision: fp32`."
            )
        for variant in finished:
            for node in compared_nodes(variant).values():
                ensure(node)

    def _train(self, leg: Graph, ensure: Ensure, log: Log) -> dict[str, Any] | None:
        model, paused = model_of(leg), isinstance(leg, Paused)
        if not (step := diverged_at(model)):
            if paused and not model.stored():
                log(f"{leg.name} will pause at step {leg.recipe.train.stop_at_step:,}.")
            try:
                result = ensure(model)
            except Diverged as error:
                self.store.set_note(_note(model), {"step": (step := error.step)})
        if step:
            log(f"{leg.name} diverged at step {step:,}, and is dropped.")
            earlier = self._fates[leg.name]["fingerprint"] if leg.name in self._fates else None
            self._fates[leg.name] = Fate(
                outcome="diverged", step=step, asset=model.asset, fingerprint=earlier
            )
            return None
        mark_pause(self.store, leg.name, result if paused else None)
        self._fates[leg.name] = Fate(
            outcome="dropped" if paused else "finished",
            step=result.metrics["steps"],
            asset=model.asset,
            fingerprint=result.fingerprint,
        )
        return result.metrics


def _note(model: Node) -> str:
    return f"runs/{model.fingerprint}/diverged"
