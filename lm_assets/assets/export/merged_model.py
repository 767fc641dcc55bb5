"""merged_model: a recipe's result as a plain transformers model."""

from typing import Any

from lm_assets.assets.base.plain_model import copy_processor, plain_model, processor_input
from lm_assets.assets.export.export import Export
from lm_assets.assets.export.output_files import export_output
from lm_assets.assets.model.card import write_card
from lm_assets.backends.local import LocalBackend
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.worker.job import MergeTask
from lm_assets.worker.metrics import MergeMetrics


class MergedModel(Export[MergeMetrics]):
    """Raising its version retrains every recipe that starts from an adapter."""

    name = "merged_model"
    description = "The result folded into a plain transformers model."

    def source(self, lineage: list[Recipe]) -> str | None:
        return lineage[0].result_asset if plain_model(lineage) == self.name else None

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("merged", recipe.merged, ("dtype",))

    def node(self, graph: Nodes) -> Node:
        def build(work: Work) -> MergeMetrics:
            base, trained = work.result(graph.node("base_weights")), work.result(self.source_node(graph))
            probe = "".join(text for text, _ in trained.metrics.get("sample", ())) or "A probe."
            task = MergeTask(trained.path, probe, graph.resolved.recipe.merged.dtype)
            copy_processor(graph.resolved, work.folder)
            export_output(graph.resolved, trained.path, work.folder)
            write_card(graph, work)
            job = graph.resolved.job(task, work.folder, base.path)
            return LocalBackend(graph.resolved.store).run(job, work.log)

        inputs: dict[str, Any] = {**processor_input(graph.resolved)}
        inputs |= {"resolution": side} if inputs and (side := graph.resolved.resolution) else {}
        return self.export_node(graph, build, inputs)
