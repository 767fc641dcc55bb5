"""svd_checkpoint: EVA's components and spectra for every target layer."""

from typing import TYPE_CHECKING, Any

from lm_assets.models.eva_ranks import components_to_store
from lm_assets.recipe.schema import Recipe
from lm_assets.stages.node import Node, Work, settings_of

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

_PASS_KEYS = ("label_mask", "tokens", "batch_size", "convergence", "min_batches", "seed")


def pass_settings(recipe: Recipe) -> dict[str, Any]:
    """Rank, rho and metric are absent: the stored components serve them all."""
    if not (adapter := recipe.adapter):
        return {}
    return {
        "components": components_to_store(adapter),
        **settings_of("model", recipe.model, ("quantize",)),
        **settings_of("adapter", adapter, ("targets", "ignore", "also_train")),
        **settings_of("adapter.eva", adapter.eva, _PASS_KEYS),
    }


def node(graph: "Graph") -> Node:
    base, data = graph.node("base_weights"), graph.node("training_set")
    settings = pass_settings(graph.recipe) | {"train.precision": graph.precision}

    def build(work: Work) -> dict[str, Any]:
        job = graph.job("decompose", work, base=work.result(base).path)
        return graph.run(job, work, graph.recipe.train.processes)

    inputs = {"base_weights": base.fingerprint, "training_set": data.fingerprint}
    return Node(graph.name, "svd_checkpoint", 1, settings, inputs, build, [base, data], gpu=True)
