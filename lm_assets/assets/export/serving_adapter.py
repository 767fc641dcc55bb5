"""serving_adapter: the adapter in the form that vLLM and llama.cpp read correctly."""

import shutil

from lm_assets.assets.export.export import Export
from lm_assets.assets.export.output_files import export_output
from lm_assets.assets.model.card import write_card
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.models.export.one_rank import VLLM_RANKS, ServingMetrics, unservable, write_one_rank
from lm_assets.models.families.file_patterns import PROCESSOR, matching, small_files
from lm_assets.recipe.schema import Recipe


class ServingAdapter(Export[ServingMetrics]):
    name = "serving_adapter"
    description = "The adapter with one rank and no scale, for vLLM and llama.cpp."
    version = 2

    def source(self, lineage: list[Recipe]) -> str | None:
        """Servers apply only low-rank updates to linear layers."""
        model, adapter, data = lineage[0].model, lineage[0].adapter, lineage[0].data
        formats = {(source.format or data.format or "").lower() for source in data.sources}
        adds_tokens = model.add_tokens or "chemlactica" in formats
        servable = adapter and adapter.type != "dora" and not adapter.also_train and not adds_tokens
        return "lora_adapter" if servable and not lineage[0].trains_vision else None

    def obstacle(self, graph: Nodes) -> str | None:
        adapter = self.source_node(graph).stored()
        return unservable(adapter.path) if adapter else None

    def node(self, graph: Nodes) -> Node:
        def build(work: Work) -> ServingMetrics:
            adapter = work.result(self.source_node(graph)).path
            for name, path in (small_files(adapter) | matching(adapter, PROCESSOR)).items():
                (work.folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, work.folder / name)
            export_output(graph.resolved, adapter, work.folder)
            write_card(graph, work)
            metrics = write_one_rank(adapter, work.folder, work.result(graph.node("base_weights")).path)
            if metrics["rank"] not in VLLM_RANKS:
                work.log(f"Its rank is {metrics['rank']}, and vLLM takes at most {VLLM_RANKS[-1]}.")
            if graph.resolved.resolution:
                work.log(
                    "A server prepares images as the base does, not at `images.resolution`. "
                    "Give vLLM the size in `--mm-processor-kwargs`, or serve `merged_model`."
                )
            return metrics

        return self.export_node(graph, build)
