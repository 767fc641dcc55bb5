"""merged_model: a recipe's result as a plain transformers model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lm_assets.stages import launch
from lm_assets.stages.card import write_card
from lm_assets.stages.evaluation import guarded
from lm_assets.stages.node import Node, Work

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    base, trained = graph.node("base_weights"), graph.node(graph.recipe.result_asset)

    def build(work: Work) -> dict[str, Any]:
        job = graph.job("merge", work, base=work.result(base).path, trained=work.result(trained).path)
        sample = "".join(text for text, _ in work.result(trained).metrics["sample"])
        write_card(graph, work)
        return launch.run_job(replace(job, options={"probe": sample or "A probe."}), work.log)

    inputs = {trained.asset: trained.fingerprint}
    return guarded(graph, Node(graph.name, "merged_model", 1, {}, inputs, build, [base, trained]))
