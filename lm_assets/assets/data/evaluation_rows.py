"""Finds the rows of a recipe's evaluations that its training files ask too.

Only those rows go into the training set's fingerprint, so an evaluation that overlaps nothing changes none.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lm_assets.data.corpus import read_records, write_records
from lm_assets.data.dataset.asked import Asked
from lm_assets.data.images.reading import ImageReader
from lm_assets.data.images.rows import RowImages
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.json_rows import row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.flags import LeftOut
from lm_assets.data.records.formats import format_code, formatted
from lm_assets.data.records.prompts import to_prompts, to_tasks
from lm_assets.data.records.record import Record
from lm_assets.data.records.shapes import Seen, to_records
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.engine.node import Node, ResultOf
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns, Source
from lm_assets.store.hashing import hash_value


@dataclass
class Overlap:
    rows: list[Asked] = field(default_factory=list)
    """The evaluations' rows whose opening is also that of a row in the shards."""
    faults: list[str] = field(default_factory=list)
    """Why files could not be compared."""


@dataclass(frozen=True)
class _Reading:
    """One way to read a row: an evaluation's file may have the fields of any of the training files."""

    columns: Columns | None = None
    format: str | None = None
    code: str | None = None
    as_tasks: bool = False

    def records(self, value: Any, reader: ImageReader | None) -> list[Record]:
        for read in (to_tasks,) if self.as_tasks else (to_prompts, to_records):
            with suppress(BadRow, LeftOut):
                row = formatted(self.format, self.code, value) if self.format else value
                if not reader:
                    return read(row, self.columns, Seen())
                images = RowImages.of(row, self.columns)
                for record in (records := read(images.row, images.columns, Seen())):
                    images.attach(record, partial(reader.load, keep=lambda *_: None))
                return records
        return []


def find_overlap(resolved: ResolvedRecipe, shards: list[Node], result_of: ResultOf) -> Overlap:
    """The answer is noted in the store, so that no file is read again until one of them changes."""
    overlap = Overlap()
    for file in resolved.evaluation_files.files:
        try:
            note = _compared(resolved, file, shards, result_of)
        except _Unreadable as fault:
            overlap.faults.append(str(fault))
            continue
        overlap.rows += [Asked(opening, system, tuple(turns)) for opening, system, turns in note["rows"]]
        overlap.faults += [f"{file.name}: {note['fault']}."] if note["fault"] else []
    overlap.rows = sorted(set(overlap.rows), key=str)
    return overlap


class _Unreadable(Exception):
    """A file, or the format for it, cannot be opened now. That is not noted, since it may pass."""


@contextmanager
def _opening() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _Unreadable(str(error)) from None


def _compared(resolved: ResolvedRecipe, file: SourceFile, shards: list[Node], result_of: ResultOf) -> Any:
    store, source = resolved.store, file.source
    with _opening():
        snapshot, readings = Snapshot.take(store, file), _readings(resolved, source)
        # The file may have a training file's column of images, under a name that does not say so.
        columns = next((way.columns for way in readings if way.columns and way.columns.image), source.columns)
        images = resolved.images_in(replace(file, source=replace(source, columns=columns)), in_full=True)
    options = [
        file_kind(file.path),
        source.records,
        source.encoding,
        source.sheet,
        resolved.recipe.data.split_by,
        *([images.digest, images.reader.hosts] if images else []),
    ]
    ways = [
        [way.columns and vars(way.columns), way.format, way.code, *["tasks"] * way.as_tasks]
        for way in readings
    ]
    key = f"overlaps/{hash_value([snapshot.digest, options, ways, sorted(s.fingerprint for s in shards)])}"
    if note := store.note(key):
        return note
    results = list(map(result_of, shards))
    with _opening():
        asked, fault = _read(resolved, snapshot, readings, images.reader if images else None)
    openings, shared = np.array([row.opening for row in asked], np.uint64), np.zeros(len(asked), bool)
    for result in results:
        shared |= np.isin(openings, Shard(result.path).column("question_hash"))
    store.set_note(key, note := {"rows": [asked[at] for at in np.flatnonzero(shared)], "fault": fault})
    return note


def _readings(resolved: ResolvedRecipe, source: Source) -> list[_Reading]:
    data = resolved.recipe.data
    sources = [source] if source.columns or source.format else [source, *data.sources]
    pairs = dict.fromkeys((named.columns, named.format) for named in sources)
    pairs |= {} if source.columns or source.format else {(None, data.format): None}
    project = resolved.store.project
    ways = [_Reading(columns, name, format_code(project, name) if name else None) for columns, name in pairs]
    has_tasks = any(file.rows == "tasks" for file in resolved.sources)
    return ways + [replace(way, as_tasks=True) for way in ways if has_tasks]


def _read(
    resolved: ResolvedRecipe, snapshot: Snapshot, readings: list[_Reading], reader: ImageReader | None
) -> tuple[list[Asked], str]:
    """What a file's rows ask, and why the rest of it could not be read."""
    data, stored, fault = resolved.recipe.data, list[dict[str, Any]](), ""
    with TemporaryDirectory() as scratch, snapshot.opened(Path(scratch)) as file:
        try:
            stored.extend(_records(file, readings, reader))  # It keeps the rows before a fault.
        except BadFile as error:
            fault = str(error)
        write_records(Path(scratch), stored, Redactor.of(data))
        asked = {Asked.of(record, data.split_by == "row") for *_, record in read_records(Path(scratch))}
    return sorted(asked, key=str), fault or (
        "" if asked else "none of its rows has a known shape; name its `columns`"
    )


def _records(
    file: SourceFile, readings: list[_Reading], reader: ImageReader | None
) -> Iterator[dict[str, Any]]:
    """As a corpus stores them, since they must be redacted as training rows are."""
    for row, (_, raw) in enumerate(read_rows(file.path, file.source, lambda _: None), 1):
        with suppress(BadRow):  # The evaluation reports it.
            value = row_value(raw)
            for record in (record for reading in readings for record in reading.records(value, reader)):
                yield {"row": row, **replace(record, fields=None).stored()}
