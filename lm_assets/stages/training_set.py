"""training_set: which shards, with what weights, and an index over them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lm_assets.data.indexing import write_index
from lm_assets.data.selection import Member
from lm_assets.data.sources import SourceFile
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.store.result import Result
from lm_assets.training.job import TrainingSet

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

_KEYS = ("overlong", "packing", "min_window", "attention", "deduplicate", "min_tokens", "max_tokens")


@dataclass(frozen=True)
class FileNodes:
    file: SourceFile
    corpus: Node
    shard: Node

    @property
    def identity(self) -> list[Any]:
        return [
            self.shard.fingerprint,
            self.file.split or "unused",
            self.file.source.weight,
            self.file.excludes,
        ]


def members(graph: "Graph") -> list[FileNodes]:
    """In the index's order, which follows content so that a rename changes nothing."""
    return sorted(graph.files, key=lambda entry: entry.identity)


def node(graph: "Graph") -> Node:
    data, entries = graph.recipe.data, members(graph)
    settings = settings_of("data", data, _KEYS) | {"data.max_length": graph.max_length}
    if not isinstance(data.validation, tuple):
        settings["data.validation"] = data.validation or 0

    def build(work: Work) -> dict[str, Any]:
        results = [(work.result(entry.corpus), work.result(entry.shard)) for entry in entries]
        parts = [
            Member(e.file.name, corpus.path, shard.path, e.file.split, e.file.source.weight, e.file.excludes)
            for e, (corpus, shard) in zip(entries, results, strict=True)
        ]
        metrics = write_index(parts, data, graph.max_length, work.folder, work.log)
        if data.validation and not metrics["validation_examples"]:
            work.log(
                "No row fell into the validation split; set `data.validation` to a row count to get one."
            )
        return metrics | {
            "files": len(entries),
            "rows_read": sum(c.metrics["rows_kept"] + c.metrics["rows_rejected"] for c, _ in results),
            "rows_rejected": sum(result.metrics["rows_rejected"] for pair in results for result in pair),
            "sample": next(
                (shard.metrics["sample"] for _, shard in results if "sample" in shard.metrics), []
            ),
        }

    inputs = {"packed_shards": [entry.identity for entry in entries]}
    files = {entry.file.name: entry.corpus.inputs["file"] for entry in graph.files}
    shards = [entry.shard for entry in graph.files]
    return Node(graph.name, "training_set", 1, settings, inputs, build, shards, files=files)


def for_worker(graph: "Graph", work: Work) -> TrainingSet:
    index = work.result(graph.node("training_set"))
    shards = [str(work.result(entry.shard).path) for entry in members(graph)]
    tokens, conversations = index.metrics["tokens"], index.metrics["has_conversations"]
    return TrainingSet(
        str(index.path), shards, graph.max_length, graph.recipe.data.attention, tokens, conversations
    )


def tokens_per_source(graph: "Graph", index: Result) -> dict[str, int]:
    """Training tokens in an epoch, for each entry of `data.sources`."""
    totals: dict[str, int] = {}
    for entry, tokens in zip(members(graph), index.metrics["tokens_per_member"], strict=True):
        if entry.file.split == "train":
            totals[entry.file.source.path] = totals.get(entry.file.source.path, 0) + tokens
    return dict(sorted(totals.items()))
