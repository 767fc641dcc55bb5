"""raw_corpus: one source file as clean records."""

from typing import TYPE_CHECKING, Any

from lm_assets.data.corpus import write_corpus
from lm_assets.data.formats import format_code
from lm_assets.data.sources import SourceFile, file_kind
from lm_assets.errors import UserError
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.store.hashing import file_stamp, hash_value

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph", file: SourceFile) -> Node:
    source, data = file.source, graph.recipe.data
    code = format_code(graph.store.project, source.format) if source.format else None
    try:
        stamp = file_stamp(file.path)
        inputs = {"file": graph.store.file_hashes.of(file.path)}
    except OSError as error:
        raise UserError(f"{file.name}: cannot be read ({error.strerror}).") from None
    settings = {
        "type": list(file_kind(file.path)),
        **settings_of("source", source, ("columns", "records", "encoding", "sheet")),
        **settings_of("data", data, ("allow_bad_rows",)),
    }
    if source.format:
        settings["source.format"] = source.format.rpartition(":")[2] if code else source.format.lower()
    if code:
        inputs["format"] = hash_value(code)

    def build(work: Work) -> dict[str, Any]:
        metrics = write_corpus(file, code, data.allow_bad_rows, work.folder, work.log, work.spread)
        # The records would otherwise be stored under the fingerprint of other content.
        if not file.path.exists() or file_stamp(file.path) != stamp:
            raise UserError(f"{file.name}: changed while it was being read; run again once it is complete.")
        return metrics

    return Node(graph.name, "raw_corpus", 1, settings, inputs, build, [], file.partition, stamp[0])
