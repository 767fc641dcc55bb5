"""raw_corpus: one source file as clean records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.data.corpus import write_corpus
from lm_assets.data.formats import format_code
from lm_assets.data.sources import SourceFile, file_kind
from lm_assets.errors import UserError
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.store.hashing import file_stamp, hash_file, hash_value
from lm_assets.store.store import Store

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


@dataclass(frozen=True)
class Snapshot:
    """A source file as it was when it was hashed."""

    file: SourceFile
    digest: str
    stamp: list[int]
    format_code: str | None

    @classmethod
    def take(cls, store: Store, file: SourceFile) -> "Snapshot":
        code = format_code(store.project, file.source.format) if file.source.format else None
        try:
            if stored := file.stored:
                digest = store.file_hashes.of_object(stored.url, stored.version, stored.sha256)
                return cls(file, digest, [stored.size], code)
            stamp = file_stamp(file.path)
            return cls(file, store.file_hashes.of(file.path), stamp, code)
        except OSError as error:
            raise UserError(f"{file.name}: cannot be read ({error.strerror}).") from None

    @contextmanager
    def opened(self, scratch: Path) -> Iterator[SourceFile]:
        """What is read would otherwise be stored under the fingerprint of other content."""
        file = self.file
        if file.stored:
            with file.stored.downloaded(scratch) as path:
                yield replace(file, path=path)
                same = hash_file(path) == self.digest
        else:
            yield file
            same = file.path.exists() and file_stamp(file.path) == self.stamp
        if not same:
            raise UserError(f"{file.name}: changed while it was being read; run again once it is complete.")


def node(graph: "Graph", file: SourceFile) -> Node:
    source, data, snapshot = file.source, graph.recipe.data, Snapshot.take(graph.store, file)
    code, inputs = snapshot.format_code, {"file": snapshot.digest}
    settings = {
        "type": list(file_kind(file.path)),
        **settings_of("source", source, ("columns", "records", "encoding", "sheet")),
        **settings_of("data", data, ("allow_bad_rows",)),
    }
    if source.format:
        settings["source.format"] = source.format.rpartition(":")[2] if code else source.format.lower()
    if code:
        inputs["format"] = hash_value(code)
    build = partial(_read, snapshot, data.allow_bad_rows)
    return Node(
        *(graph.name, "raw_corpus", 1, settings, inputs, build),
        partition=file.partition,
        source_bytes=snapshot.stamp[0],
        portable=(lambda: build) if file.stored else None,
    )


def _read(snapshot: Snapshot, allow_bad_rows: float, work: Work) -> dict[str, Any]:
    with snapshot.opened(work.folder) as file:
        return write_corpus(file, snapshot.format_code, allow_bad_rows, work.folder, work.log, work.spread)
