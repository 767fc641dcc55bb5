"""svd_checkpoint: EVA's components and spectra for every target layer."""

from contextlib import suppress
from typing import Any

from lm_assets.assets.data.image_features import feature_nodes
from lm_assets.assets.data.training_set import for_worker
from lm_assets.assets.model.warm_start import budget_of
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import Content, Node, Nodes, Work
from lm_assets.errors import UserError
from lm_assets.models.eva.allocation import allocate, read_spectra
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import Result
from lm_assets.worker.job import DecomposeTask
from lm_assets.worker.metrics import SvdMetrics

_PASS_KEYS = ("label_mask", "tokens", "batch_size", "convergence", "min_batches", "seed", "precondition")


class SvdCheckpoint(AssetKind[SvdMetrics]):
    name = "svd_checkpoint"
    description = "The principal components of each target layer's input, for EVA."
    gpu = True
    counted = ("tokens",)
    uses = ("image_features",)

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        adapter = lineage[0].adapter
        wanted = adapter and adapter.uses_svd and not adapter.eva.file
        return ["base_weights", "training_set"] if wanted else None

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """Rank, rho and metric are absent: the stored components serve them all."""
        assert recipe.adapter
        return {
            "components": recipe.adapter.stored_components,
            **settings_of("model", recipe.model, ("quantize",)),
            **settings_of("adapter", recipe.adapter, ("targets", "ignore", "also_train")),
            **settings_of("adapter.eva", recipe.adapter.eva, _PASS_KEYS),
        }

    def node(self, graph: Nodes) -> Node:
        resolved, base = graph.resolved, graph.node("base_weights")

        def build(work: Work) -> SvdMetrics:
            budget_of(resolved, work.result(graph.node("training_set")).metrics)  # It may be refused.
            job = resolved.job(DecomposeTask(for_worker(graph, work)), work.folder, work.result(base).path)
            return resolved.backend.run(job, work.log, resolved.recipe.train.processes)

        inputs = {"base_weights": base, "training_set": Content(graph.node("training_set"))}
        settings = {"train.precision": resolved.precision} | resolved.expert_settings
        return self.new_node(graph, build, inputs, settings, waits_for=feature_nodes(graph))

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        with suppress(UserError):  # Training reports a rank that the data cannot give.
            if adapter := graph.resolved.recipe.adapter:
                return {"rank_per_layer": Shown("ranks", allocate(read_spectra(result.path), adapter))}
        return {}
