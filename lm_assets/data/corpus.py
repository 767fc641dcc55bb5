"""Writes one source file as clean records in Parquet, and reads them back."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from lm_assets.data.images.collecting import ImageCollector, pack_images
from lm_assets.data.images.reading import ImageReader
from lm_assets.data.images.rows import RowImages
from lm_assets.data.limits import BadFile, BadRow, Row
from lm_assets.data.output.rows import OutputRules
from lm_assets.data.parallel import ordered_map
from lm_assets.data.readers.json_rows import JsonLine, row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.fields import UnknownShape
from lm_assets.data.records.flags import LeftOut
from lm_assets.data.records.formats import formatted, load_format
from lm_assets.data.records.labels import BesideText
from lm_assets.data.records.preferences import to_preferences
from lm_assets.data.records.prompts import row_as_json, to_prompts, to_tasks
from lm_assets.data.records.record import Record
from lm_assets.data.records.shapes import Seen, to_records
from lm_assets.data.redaction.masked_answers import check_masked
from lm_assets.data.redaction.personal_data import rows_with_personal_data
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.data.redaction.row_lists import PERSONAL, REDACTED, append_rows
from lm_assets.data.rejections import Rejections, rejection
from lm_assets.errors import UserError
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Columns, RowForm, Source

RECORDS = "records.parquet"
SCHEMA = pa.schema(
    [("row", pa.int64()), ("hash", pa.uint64())]
    + [(name, pa.large_string()) for name in ("text", "messages", "tools", "more")]
)
_CHUNK_CHARACTERS = 1_000_000
_CHUNK_ROWS, _CHUNK_ROWS_WITH_IMAGES = 4_000, 250
_FIELDS_LISTED = 100
_ROWS_TO_JUDGE = 1_000
"""Unused labels are looked for from this row on, or else at the end of the file."""

_READERS: dict[RowForm, Callable[[Any, Columns | None, Seen], list[Record]]] = {
    "answers": to_records,
    "pairs": partial(to_preferences, False),
    "thumbs": partial(to_preferences, True),
    "prompts": to_prompts,
    "tasks": to_tasks,
}

Chunk = list[tuple[int, Row]]


class CorpusMetrics(TypedDict):
    rows_kept: int
    rows_rejected: int
    rows_empty: int
    rows_left_out: int
    """Rows that a label or a weight excludes from training, and preferences with an empty answer."""
    unused_fields: list[str]
    rows_redacted: NotRequired[int]
    rows_with_personal_data: NotRequired[int]
    images: NotRequired[int]
    stopped_at_limit: NotRequired[bool]
    """Whether the file has rows after those that `data.limit` let be read."""


@dataclass(frozen=True)
class RowRules:
    """What the rest of a recipe asks of a file's rows."""

    redactor: Redactor = Redactor()
    check: Callable[[Record], None] | None = None
    """Raises `BadRow` for a prompt that a reward cannot score."""
    refuse_unused_labels: bool = True
    output: OutputRules = OutputRules()
    images: ImageReader | None = None
    no_images: str = "has an image, and the model cannot see; remove the row"
    """Why a row with an image is refused, and the fix, where there is no reader for them."""


@dataclass
class _Cleaned:
    batch: pa.RecordBatch
    rejected: list[dict[str, Any]]
    left_out: list[dict[str, Any]]
    empty: int
    unused: set[str]
    flag_fields: set[str]
    """The fields whose values excluded a row."""
    redacted: list[dict[str, Any]]
    personal: list[dict[str, Any]]
    beside_text: BesideText


def write_corpus(
    file: SourceFile,
    format_code: str | None,
    allow_bad_rows: float,
    folder: Path,
    log: Log,
    spread: bool,
    limit: int | None = None,
    rules: RowRules = RowRules(),
) -> CorpusMetrics:
    if file.source.format:
        load_format(file.source.format, format_code)
    progress = Progress(log, f"Reading {file.name}", file.path.stat().st_size)
    rejections = Rejections(folder, file.name, allow_bad_rows)
    rows = read_rows(file.path, file.source, progress.update, lambda line: log(f"{file.name}: {line}."))
    chunks = _chunks(islice(rows, limit), _CHUNK_ROWS_WITH_IMAGES if rules.images else _CHUNK_ROWS)
    kept = empty = left_out = redacted = personal = 0
    beside_text, clean = BesideText(), partial(_clean, file.source, file.rows, format_code, rules, folder)
    unused: set[str] = set()
    flag_fields: set[str] = set()
    try:
        with _writer(folder) as out:
            for cleaned in ordered_map(clean, chunks, spread):
                rejections.add(cleaned.rejected)
                rejections.keep(cleaned.left_out)
                kept, empty = kept + len(cleaned.batch), empty + cleaned.empty
                left_out += len(cleaned.left_out)
                unused |= cleaned.unused if len(unused) < _FIELDS_LISTED else set()
                flag_fields |= cleaned.flag_fields
                if len(cleaned.batch):
                    out.write_batch(cleaned.batch)
                append_rows(folder / REDACTED, cleaned.redacted)
                append_rows(folder / PERSONAL, cleaned.personal)
                redacted, personal = redacted + len(cleaned.redacted), personal + len(cleaned.personal)
                if rules.refuse_unused_labels:
                    beside_text.update(cleaned.beside_text)
                if beside_text.rows >= _ROWS_TO_JUDGE:
                    beside_text.check()
        beside_text.check()
    except BadFile as fault:
        raise UserError(f"{file.name}: {fault}.") from None
    rejections.check(kept + left_out + rejections.count)
    for key in sorted(flag_fields & unused):
        raise UserError(
            f"{file.name}: `{key}` says no in some rows, which would leave them out, and neither yes nor no "
            f"in others. Mend those, or add `columns: {{ignore: [{key}]}}` to the source to train on all."
        )
    if not kept + left_out:
        log(f"{file.name} holds no records, so nothing in it is used.")
    metrics: CorpusMetrics = {
        "rows_kept": kept,
        "rows_rejected": rejections.count,
        "rows_empty": empty,
        "rows_left_out": left_out,
        "unused_fields": sorted(name[:100] for name in unused)[:_FIELDS_LISTED],
        "rows_redacted": redacted,
        "rows_with_personal_data": personal,
        "stopped_at_limit": _has_more(rows),
    }
    if rules.images:
        metrics["images"] = pack_images(folder)
        if (column := file.source.columns and file.source.columns.image) and kept and not metrics["images"]:
            raise UserError(f"{file.name}: no row has an image in `{column}`; mend `columns.image`.")
    return metrics


def _has_more(rows: Iterator[Row]) -> bool:
    try:
        return next(rows, None) is not None
    except BadFile:
        return True


def write_records(folder: Path, stored: list[dict[str, Any]], redactor: Redactor) -> None:
    """Writes a corpus from dicts that each hold a `row` number and the result of `Record.stored`."""
    with _writer(folder) as out:
        for start in range(0, len(stored), _CHUNK_ROWS):
            written = pa.RecordBatch.from_pylist(stored[start : start + _CHUNK_ROWS], SCHEMA)
            batch, redacted = redactor.batch(written)
            out.write_batch(batch)
            append_rows(folder / REDACTED, redacted)
            append_rows(folder / PERSONAL, rows_with_personal_data(batch))


def _writer(folder: Path) -> pq.ParquetWriter:
    return pq.ParquetWriter(folder / RECORDS, SCHEMA, use_dictionary=False, write_statistics=False)


def _chunks(rows: Iterator[Row], most_rows: int) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for entry in enumerate(rows, 1):
        chunk.append(entry)
        value = entry[1][1]
        size += len(value.text if isinstance(value, JsonLine) else str(value))
        if size > _CHUNK_CHARACTERS or len(chunk) == most_rows:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _clean(
    source: Source, form: RowForm, code: str | None, rules: RowRules, folder: Path, chunk: Chunk
) -> _Cleaned:
    kept, faults, left_out, empty, seen, flag_fields = [], [], [], 0, Seen(), set()
    read, named = _READERS[form], None if source.format else source.columns
    collector = rules.images and ImageCollector(rules.images, folder)
    for row, (line, raw) in chunk:
        value, columns = None, named
        try:
            value = formatted(source.format, code, row_value(raw)) if source.format else row_value(raw)
            if collector:
                images = RowImages.of(value, named)
                value, columns = images.row, images.columns
                seen.unused |= images.unused
            columns = rules.output.columns(value, columns)
            as_text = rules.output.with_text_answers(value, columns)
            records = read(as_text, columns, Seen() if source.format else seen)
            for record in records:
                rules.output.conform(record)
                check_masked(record, rules.redactor, rules.output)
                if record.fields and as_text is not value:  # The user's functions get the row as it is.
                    record.fields = row_as_json(value)
                if collector:
                    images.attach(record, collector.load)
            if rules.check and records:
                rules.check(records[0])
            kept += [{"row": row, **record.stored()} for record in records]
            empty += not records
        except LeftOut as reason:
            left_out.append(rejection(row, line, reason, ""))
            flag_fields.update([reason.field] if reason.field else [])
        except BadRow as fault:
            content = raw.text.strip() if isinstance(raw, JsonLine) else raw
            unseen = not collector and _has_images(value, named)
            faults.append(
                (row, line, BadRow(rules.no_images) if unseen else fault, "" if content is fault else content)
            )
    rejected = [rejection(row, line, _reason(fault, seen), content) for row, line, fault, content in faults]
    batch, redacted = rules.redactor.batch(pa.RecordBatch.from_pylist(kept, SCHEMA))
    personal = rows_with_personal_data(batch)
    return _Cleaned(
        batch, rejected, left_out, empty, seen.unused, flag_fields, redacted, personal, seen.beside_text
    )


def _has_images(row: Any, columns: Columns | None) -> bool:
    with suppress(BadRow):
        return bool(RowImages.of(row, columns).sources)
    return False


def _reason(fault: BadRow, seen: Seen) -> object:
    if isinstance(fault, UnknownShape) and (missing := sorted(seen.required.difference(fault.keys))):
        names = " or ".join(f"`{name}`" for name in missing)
        return f"has no {names}, which other rows have; add it or remove the row"
    return fault


def group_count(folder: Path) -> int:
    return pq.read_metadata(folder / RECORDS).num_row_groups


def read_group(folder: Path, group: int) -> list[tuple[int, int, Record]]:
    """The row number, hash and record of each entry in a Parquet row group."""
    with pq.ParquetFile(folder / RECORDS) as file:
        columns = file.read_row_group(group, use_threads=False).to_pydict()
    return [(row, digest, Record.loaded(*rest)) for row, digest, *rest in zip(*columns.values(), strict=True)]


def read_records(folder: Path) -> Iterator[tuple[int, int, Record]]:
    for group in range(group_count(folder)):
        yield from read_group(folder, group)


def find_records(folder: Path, hashes: ArrayLike) -> dict[int, Record]:
    """The records that have these hashes. No other is parsed."""
    wanted, records = pa.array(hashes, pa.uint64()), dict[int, Record]()
    with pq.ParquetFile(folder / RECORDS) as file:
        for batch in file.iter_batches(use_threads=False):
            columns = batch.filter(pc.is_in(batch["hash"], wanted)).to_pydict().values()
            records |= {digest: Record.loaded(*rest) for _, digest, *rest in zip(*columns, strict=True)}
    return records
