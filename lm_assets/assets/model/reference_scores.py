"""reference_scores: the starting model's log-probabilities of the answers that a run reaches."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from lm_assets.assets.data.training_set import for_worker
from lm_assets.assets.model.starting_adapter import lent_adapter, starting_folder, starting_inputs
from lm_assets.data.dataset.order import Budget
from lm_assets.engine.kind import AssetKind, Nodes
from lm_assets.engine.node import Content, Node, Pending, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import ReferenceTask
from lm_assets.worker.metrics import ReferenceMetrics

_ROWS = "rows_reached"


class ReferenceScores(AssetKind[ReferenceMetrics]):
    name = "reference_scores"
    description = "The starting model's log-probability of each answer that training reaches."
    gpu = True
    counted = ("computed", "reused")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return ["base_weights", "training_set"] if lineage[0].objective.uses_reference_scores else None

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        return lent_adapter(resolved)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """Beta and the rate are absent, and `dpo` and `ipo` share their scores."""
        mismatches = {"mismatches": True} if recipe.objective.type == "kto" else {}
        return settings_of("model", recipe.model, ("quantize",)) | mismatches

    def node(self, graph: Nodes) -> Node:
        resolved, recipe = graph.resolved, graph.resolved.recipe
        base, data = graph.node("base_weights"), graph.node("training_set")
        start = starting_inputs(graph)
        form: dict[str, Any] = {"train.precision": resolved.precision}
        if added := resolved.tokenizer.setup.add_tokens:
            form["model.add_tokens"] = list(added)
        if resolved.precision != "fp32":  # An adapter's frozen base is rounded, and a trained one is not.
            form["weights"] = resolved.precision if recipe.adapter else "fp32"

        def reach() -> dict[str, Any]:
            """A run that reaches every row needs the same scores in any order."""
            if not (index := data.stored()):
                raise Pending(data.label)
            size = index.metrics["train_examples"]
            total = Budget(recipe.train, size, index.metrics["tokens"], resolved.max_length).total
            return {_ROWS: total, "train.seed": recipe.train.seed} if total < size else {}

        def build(work: Work) -> ReferenceMetrics:
            task = ReferenceTask(
                for_worker(graph, work),
                resolved.run_folder(base.fingerprint),
                hash_value(
                    [self.version, form, recipe.model.quantize, *(own.fingerprint for own in start.values())]
                ),
                reach().get(_ROWS),
                recipe.objective.type == "kto",
                starting_folder(graph, work, start),
            )
            job = resolved.job(task, work.folder, work.result(base).path)
            return resolved.backend.run(job, work.log, recipe.train.processes)

        inputs = {"base_weights": base, "training_set": Content(data)} | start
        return _Reaching(self.new_node(graph, build, inputs, form), reach)


class _Reaching(Node):
    """It has further settings, which are known only once the training set is built."""

    def __init__(self, plain: Node, reach: Callable[[], dict[str, Any]]) -> None:
        vars(self).update(vars(plain))
        self._plain, self._reach = plain, reach

    @cached_property
    def identity(self) -> dict[str, Any]:
        self.settings = self._plain.settings | self._reach()
        return replace(self._plain, settings=self.settings).identity
