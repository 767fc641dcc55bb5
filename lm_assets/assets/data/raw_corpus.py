"""raw_corpus: one source file as clean records."""

from functools import partial
from typing import Any

from lm_assets.backends.backend import FileWork
from lm_assets.data.corpus import CorpusMetrics, write_corpus
from lm_assets.data.readers.documents import reader_libraries
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import FileStage, Node, Nodes
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Columns, Recipe
from lm_assets.store.hashing import hash_value


class RawCorpus(AssetKind[CorpusMetrics]):
    name = "raw_corpus"
    description = "One source file as clean records, with its rejected rows."
    version = 2
    partitioned = True
    counted = ("rows_kept", "rows_rejected", "rows_left_out")

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return []

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("data", recipe.data, ("allow_bad_rows",))

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        source, snapshot = file.source, Snapshot.take(graph.resolved.store, file)
        code = snapshot.format_code
        inputs: dict[str, Any] = {"file": snapshot.digest}
        settings: dict[str, Any] = {"type": list(file_kind(file.path))}
        settings |= settings_of("source", source, ("records", "encoding", "sheet"))
        if file.rows != "answers":
            settings["rows"] = file.rows
        if source.columns:
            named = settings_of("", source.columns, Columns.keys())
            settings["source.columns"] = {key.removeprefix("."): value for key, value in named.items()}
        if source.format:
            settings["source.format"] = source.format.rpartition(":")[2] if code else source.format.lower()
        if code:
            inputs["format"] = hash_value(code)
        if libraries := reader_libraries(file.path, file.name):
            inputs["libraries"] = libraries
        data = graph.resolved.recipe.data
        limit = data.limit if file.split == "train" and not hidden else None
        settings |= {"data.limit": limit} if limit else {}
        build = partial(_read, snapshot, data.allow_bad_rows, limit)
        stage = FileStage(lambda: build, snapshot.stamp[0], portable=file.portable)
        return self.new_node(graph, stage, inputs, settings, partition=file.partition, hidden=hidden)


def _read(snapshot: Snapshot, allow_bad_rows: float, limit: int | None, work: FileWork) -> CorpusMetrics:
    with snapshot.opened(work.folder) as file:
        return write_corpus(
            file, snapshot.format_code, allow_bad_rows, work.folder, work.log, work.spread, limit
        )
