"""merged_model: a recipe's result as a plain transformers model."""

from typing import TYPE_CHECKING, Any

from lm_assets.stages import launch
from lm_assets.stages.node import Node, Work

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    base, trained = graph.node("base_weights"), graph.node(graph.recipe.result_asset)

    def build(work: Work) -> dict[str, Any]:
        job = graph.job("merge", work, base=work.result(base).path, trained=work.result(trained).path)
        return launch.run_job(job, work.log)

    return Node(
        graph.name, "merged_model", 1, {}, {trained.asset: trained.fingerprint}, build, [base, trained]
    )
