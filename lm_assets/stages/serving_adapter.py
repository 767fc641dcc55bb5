"""serving_adapter: the adapter in the form that vLLM and llama.cpp read correctly."""

import shutil
from typing import TYPE_CHECKING, Any

from lm_assets.models.one_rank import write_one_rank
from lm_assets.stages.card import write_card
from lm_assets.stages.evaluation import guarded
from lm_assets.stages.model_files import small_files
from lm_assets.stages.node import Node, Work

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    trained = graph.node("lora_adapter")

    def build(work: Work) -> dict[str, Any]:
        adapter = work.result(trained).path
        for name, path in small_files(adapter).items():
            (work.folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, work.folder / name)
        write_card(graph, work)
        return write_one_rank(adapter, work.folder)

    inputs = {"lora_adapter": trained.fingerprint}
    return guarded(graph, Node(graph.name, "serving_adapter", 1, {}, inputs, build, [trained]))
