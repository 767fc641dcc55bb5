"""reference_scores: the starting model's log-probabilities of the answers that a run reaches."""

from typing import Any

from lm_assets.assets.data.image_features import feature_nodes
from lm_assets.assets.data.training_set import for_worker
from lm_assets.assets.model.starting_adapter import lent_adapter, starting_folder, starting_inputs
from lm_assets.assets.model.warm_start import budget_of
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Content, Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.progress import Log
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.worker.job import ReferenceTask
from lm_assets.worker.metrics import ReferenceMetrics


class ReferenceScores(AssetKind[ReferenceMetrics]):
    name = "reference_scores"
    description = "The starting model's log-probability of each answer that training reaches."
    gpu = True
    counted = ("computed", "reused")
    uses = ("image_features",)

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
        form: dict[str, Any] = {"train.precision": resolved.precision} | resolved.expert_settings
        if added := resolved.tokenizer.setup.add_tokens:
            form["model.add_tokens"] = list(added)
        if resolved.precision != "fp32":  # An adapter's frozen base is rounded, and a trained one is not.
            form["weights"] = resolved.precision if recipe.adapter else "fp32"

        def build(work: Work) -> ReferenceMetrics:
            adapters = [adapter.fingerprint for adapter in start.values()]
            task = ReferenceTask(
                for_worker(graph, work),
                resolved.run_folder(base.fingerprint),
                hash_value([self.version, form, recipe.model.quantize, *adapters]),
                rows_reached(work.result(data)),
                recipe.objective.type == "kto",
                starting_folder(graph, work, start),
            )
            job = resolved.job(task, work.folder, work.result(base).path)
            return resolved.backend.run(job, work.log, recipe.train.processes)

        def rows_reached(index: Result) -> int | None:
            """None where the run reaches every row, and so needs the same scores in any order."""
            budget = budget_of(resolved, index.metrics)
            return budget.total if budget.total < budget.size else None

        def resolve(result_of: ResultOf, log: Log) -> Node:
            rows = rows_reached(result_of(data))
            reach = {"rows_reached": rows, "train.seed": recipe.train.seed} if rows else {}
            return self.new_node(graph, build, inputs, form | reach)

        inputs = {"base_weights": base, "training_set": Content(data)} | start
        return DeferredNode(
            self,
            graph,
            self.settings(recipe) | form,
            inputs,
            resolver=resolve,
            waits_for=feature_nodes(graph),
        )
