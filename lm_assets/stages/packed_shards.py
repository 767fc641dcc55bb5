"""packed_shards: one source file as tokens."""

from functools import partial
from typing import TYPE_CHECKING, Any

from lm_assets.data.rejections import Rejections
from lm_assets.data.sources import SourceFile
from lm_assets.progress import Progress
from lm_assets.stages.node import Build, Node, Work, settings_of

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph", file: SourceFile, corpus: Node) -> Node:
    data, tokenizing = graph.recipe.data, graph.tokenizing
    settings = tokenizing.settings | settings_of("data", data, ("train_on", "separator"))
    inputs = {"raw_corpus": corpus.fingerprint, **tokenizing.inputs}

    def portable() -> Build:
        return partial(_tokenize, file.name, tokenizing.packer(data), data.allow_bad_rows)

    return Node(
        *(graph.name, "packed_shards", 1, settings, inputs, lambda work: portable()(work), [corpus]),
        partition=file.partition,
        source_bytes=corpus.source_bytes,
        portable=portable,
    )


def _tokenize(name: str, packer: bytes, allow_bad_rows: float, work: Work) -> dict[str, Any]:
    from lm_assets.data.packing import write_shard

    (records,) = work.inputs
    kept, rejected = records.metrics["rows_kept"], records.metrics["rows_rejected"]
    rejections = Rejections(work.folder, name, allow_bad_rows)
    progress = Progress(work.log, f"Tokenizing {name}", kept)
    metrics = write_shard(records.path, packer, work.folder, rejections, progress, work.spread)
    rejections.check(kept + rejected, earlier=rejected)
    return metrics
