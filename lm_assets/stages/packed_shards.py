"""packed_shards: one source file as tokens."""

from typing import TYPE_CHECKING, Any

from lm_assets.data.rejections import Rejections
from lm_assets.data.sources import SourceFile
from lm_assets.progress import Progress
from lm_assets.stages.node import Node, Work, settings_of

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph", file: SourceFile, corpus: Node) -> Node:
    data, tokenizing = graph.recipe.data, graph.tokenizing
    settings = tokenizing.settings | settings_of("data", data, ("train_on", "separator"))
    inputs = {"raw_corpus": corpus.fingerprint, **tokenizing.inputs}

    def build(work: Work) -> dict[str, Any]:
        from lm_assets.data.packing import write_shard

        records = work.result(corpus)
        kept, rejected = records.metrics["rows_kept"], records.metrics["rows_rejected"]
        rejections = Rejections(work.folder, file.name, data.allow_bad_rows)
        packer = tokenizing.packer(data)
        progress = Progress(work.log, f"Tokenizing {file.name}", kept)
        metrics = write_shard(records.path, packer, work.folder, rejections, progress, work.spread)
        rejections.check(kept + rejected, earlier=rejected)
        return metrics

    return Node(
        graph.name, "packed_shards", 1, settings, inputs, build, [corpus], file.partition, corpus.source_bytes
    )
