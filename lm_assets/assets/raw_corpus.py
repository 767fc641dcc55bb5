"""raw_corpus: one source file as clean records."""

from functools import partial
from typing import Any

from lm_assets.backends.backend import FileWork
from lm_assets.data.corpus import CorpusMetrics, write_corpus
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.sources import SourceFile, file_kind
from lm_assets.engine.kind import AssetKind, Nodes
from lm_assets.engine.node import FileStage, Node
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value


class RawCorpus(AssetKind[CorpusMetrics]):
    name = "raw_corpus"
    description = "One source file as clean records, with its rejected rows."
    named_by = ("data.format",)
    partitioned = True
    counted = ("rows_kept", "rows_rejected")

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return []

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("data", recipe.data, ("allow_bad_rows",))

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        source, snapshot = file.source, Snapshot.take(graph.resolved.store, file)
        code, inputs = snapshot.format_code, {"file": snapshot.digest}
        settings: dict[str, Any] = {"type": list(file_kind(file.path))}
        settings |= settings_of("source", source, ("columns", "records", "encoding", "sheet"))
        if source.format:
            settings["source.format"] = source.format.rpartition(":")[2] if code else source.format.lower()
        if code:
            inputs["format"] = hash_value(code)
        build = partial(_read, snapshot, graph.resolved.recipe.data.allow_bad_rows)
        stage = FileStage(lambda: build, snapshot.stamp[0], portable=bool(file.stored))
        return self.new_node(graph, stage, inputs, settings, partition=file.partition, hidden=hidden)


def _read(snapshot: Snapshot, allow_bad_rows: float, work: FileWork) -> CorpusMetrics:
    with snapshot.opened(work.folder) as file:
        return write_corpus(file, snapshot.format_code, allow_bad_rows, work.folder, work.log, work.spread)
