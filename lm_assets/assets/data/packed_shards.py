"""packed_shards: one source file as tokens."""

from functools import partial
from typing import Any

from lm_assets.backends.backend import FileBuild, FileWork
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.rejections import Rejections
from lm_assets.data.tokenizing.shards import ShardMetrics
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import FileStage, Node, Nodes
from lm_assets.importing import IMPORT_LOCK
from lm_assets.progress import Progress
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_SPELLINGS: dict[str, dict[str, str]] = {
    "text": {"data.special_tokens": "text"},
    "tokens": {"turn_markers": "tokens"},
    "auto": {},
}
"""The settings for each value of `data.special_tokens`. A shard with neither gets safe prompts in serving."""


class PackedShards(AssetKind[ShardMetrics]):
    name = "packed_shards"
    description = "One source file as tokens and a loss mask. It uses only the base's tokenizer."
    version = 4
    partitioned = True
    counted = ("rows_rejected", "tokens")

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return [_records_asset(lineage[0]), "base_weights"]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        data = recipe.data
        return (
            settings_of("data", data, ("train_on", "separator", "allow_dropping"))
            | _SPELLINGS[data.special_tokens]
        )

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        data, tokenizer = graph.resolved.recipe.data, graph.resolved.tokenizer
        corpus, records = graph.file_node("raw_corpus", file, hidden), records_node(graph, file, hidden)
        assert isinstance(corpus.build, FileStage)

        processor = {"processor": graph.resolved.image_key} if "images" in corpus.inputs else {}

        def prepare() -> FileBuild:
            pickled = tokenizer.pickled(data, graph.resolved.image_setup if processor else None)
            return partial(_tokenize, file.name, pickled, bool(processor), data.allow_bad_rows)

        stage = FileStage(prepare, corpus.build.source_bytes, portable=True)
        inputs = {records.asset: records, **tokenizer.inputs, **tokenizer.code, **processor}
        return self.new_node(
            graph, stage, inputs, tokenizer.settings, partition=file.partition, hidden=hidden
        )

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        return {"sample": Shown("tokens", sample)} if (sample := result.metrics.get("sample")) else {}


def records_node(graph: Nodes, file: SourceFile, hidden: bool) -> Node:
    """What is tokenized. An evaluation's files, which are hidden, have no teacher."""
    return graph.file_node("raw_corpus" if hidden else _records_asset(graph.resolved.recipe), file, hidden)


def shard_origin(store: Store, shard: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The manifest of a shard's `raw_corpus`, which is empty once collected, and any teacher's name."""
    records = store.manifest("teacher_answers", shard["inputs"].get("teacher_answers", "-")) or shard
    corpus = store.manifest("raw_corpus", records["inputs"].get("raw_corpus", "-"))
    return corpus or {}, records["metrics"].get("teacher")


def shard_corpus(store: Store, shard: dict[str, Any]) -> Result | None:
    """The `raw_corpus` behind a shard, which holds its pictures. None once it is collected or damaged."""
    origin = shard_origin(store, shard)[0]
    return store.find("raw_corpus", origin["fingerprint"]) if origin else None


def spelling_policy(settings: dict[str, Any]) -> str:
    """The value of `data.special_tokens` that a shard's settings stand for."""
    return next(policy for policy, marks in _SPELLINGS.items() if marks.items() <= settings.items())


def _records_asset(recipe: Recipe) -> str:
    return "teacher_answers" if recipe.data.taught else "raw_corpus"


def _tokenize(
    name: str, tokenizer: bytes, images: bool, allow_bad_rows: float, work: FileWork
) -> ShardMetrics:
    with IMPORT_LOCK:
        from lm_assets.data.tokenizing.shard_writer import write_shard

    (records,) = work.inputs
    kept, rejected = records.metrics["rows_kept"], records.metrics["rows_rejected"]
    rejections = Rejections(work.folder, name, allow_bad_rows)
    progress = Progress(work.log, f"Tokenizing {name}", kept)
    metrics = write_shard(records.path, tokenizer, work.folder, rejections, progress, work.spread, images)
    rejections.check(kept + rejected, earlier=rejected)
    return metrics
