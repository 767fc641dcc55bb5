"""Reads an evaluation's file as the training files are read, where it has their fields.

What a file's first rows show is noted in the store, since the file may have to be downloaded for it.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.json_rows import JsonLine, row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.fields import ABSENT, field_of
from lm_assets.data.records.formats import formatted
from lm_assets.recipe.rules import source as source_rules
from lm_assets.recipe.schema import Columns, Data, Evaluation, Source
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store

_ROWS_TRIED = 20


def with_format(store: Store, file: SourceFile, name: str | None) -> SourceFile:
    """`data.format` applies as it does in training, unless the file lacks the fields that it reads."""
    if not name or file.source.format or file.source.columns:
        return file
    snapshot = Snapshot.take(store, replace(file, source=replace(file.source, format=name)))
    key = f"formats/{hash_value([snapshot.digest, name, snapshot.format_code, file.source.sheet])}"
    if not (note := store.note(key)):
        store.set_note(key, note := {"fits": _first_row_fits(snapshot, name)})
    return snapshot.file if note["fits"] else file


def _first_row_fits(snapshot: Snapshot, name: str) -> bool:
    with TemporaryDirectory() as scratch, snapshot.opened(Path(scratch)) as file, suppress(BadRow, BadFile):
        for _, written in islice(read_rows(file.path, file.source, lambda _: None), 1):
            row = written.parse() if isinstance(written, JsonLine) else written
            formatted(name, snapshot.format_code, row)
        return True
    return False


def with_columns(store: Store, file: SourceFile, entry: Evaluation, data: Data) -> SourceFile:
    """A file that names no `columns` takes those of the first training source whose fields it has."""
    if file.source.format or file.source.columns:
        return file
    named = dict.fromkeys(source.columns for source in data.listed.values() if source.columns)
    for columns in sorted(named, key=lambda columns: not columns.gives_shape):
        snapshot = Snapshot.take(store, replace(file, source=replace(file.source, columns=columns)))
        options = [snapshot.digest, vars(columns), file.source.sheet, file.source.encoding]
        if not (note := store.note(key := f"columns/{hash_value(options)}")):
            store.set_note(key, note := {"fields": _fields_in_first_rows(snapshot, columns)})
        if fitted := _fitted(columns, set(note["fields"]), entry):
            return replace(file, source=replace(file.source, columns=fitted))
    return file


def _fields_in_first_rows(snapshot: Snapshot, columns: Columns) -> list[str]:
    named, present = {*columns.roles.values(), *columns.ignore}, set()
    with TemporaryDirectory() as scratch, snapshot.opened(Path(scratch)) as file, suppress(BadFile):
        for _, written in islice(read_rows(file.path, file.source, lambda _: None), _ROWS_TRIED):
            with suppress(BadRow):
                row = row_value(written)
                present |= {name for name in named if field_of(row, name) is not ABSENT}
    return sorted(present)


def _fitted(columns: Columns, present: set[str], entry: Evaluation) -> Columns | None:
    """The columns without those that a file lacks, if the rest make a row that the entry can score."""
    absent = {role for role, name in columns.roles.items() if name not in present}
    needed = {"text", "messages", "prompt", *(() if entry.reads_prompts else ("completion", "chosen"))}
    suits_metric = not columns.text or entry.metric == "loss" or entry.reads_prompts
    fitted = replace(columns, **dict.fromkeys(absent))  # type: ignore[arg-type]
    is_valid = not any(source_rules.impossible(Source("file", fitted), False, entry.reads_prompts))
    return fitted if present and suits_metric and is_valid and not absent & needed else None
