"""Streams the rows of a source file, whatever its type."""

import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from lm_assets.data import limits
from lm_assets.data.limits import BadFile
from lm_assets.data.readers.json_rows import json_rows
from lm_assets.data.readers.lines import Row, bounded_lines
from lm_assets.data.readers.sources import KINDS, file_kind
from lm_assets.data.readers.tables import delimited_rows, sheet_rows
from lm_assets.errors import first_line
from lm_assets.recipe.schema import Source

_BINARY = ("parquet", "arrow", "xlsx")


def read_rows(path: Path, source: Source, on_position: Callable[[int], None]) -> Iterator[Row]:
    """`on_position` is told how many of the file's bytes have been read."""
    kind, compression = file_kind(path)
    if kind is None or (compression and kind in _BINARY):
        raise BadFile(f"is not a type that is read; save it as one of {', '.join(KINDS)}")
    try:
        if kind == "xlsx":
            yield from sheet_rows(path, source)
        elif kind in _BINARY:
            yield from _arrow_rows(path, kind, on_position)
        else:
            with pa.OSFile(str(path)) as stored:
                if compression:
                    _check_expansion(path, compression)
                reopen = partial(_open_text, path, compression, source.encoding)
                for count, row in enumerate(_text_rows(kind, reopen(stored), reopen, source)):
                    yield row
                    if count % 256 == 0 and not stored.closed:
                        on_position(stored.tell())
    except UnicodeError as error:
        raise BadFile(f"is not valid {source.encoding or 'Unicode'} ({error}); set `encoding`") from None
    except (OSError, pa.ArrowException) as error:
        raise BadFile(
            f"cannot be read as {compression or kind} ({first_line(error)}); save or download it again"
        ) from None


def _open_text(path: Path, compression: str | None, encoding: str | None, stored: Any = None) -> TextIO:
    with pa.input_stream(str(path), compression=compression) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))
    stream = pa.input_stream(stored or str(path), compression=compression)
    # Undecodable bytes survive as surrogates, so that the error can name their row.
    return io.TextIOWrapper(io.BufferedReader(stream), encoding, errors="surrogateescape", newline="")


def _check_expansion(path: Path, compression: str) -> None:
    stored, expanded = path.stat().st_size, 0
    with pa.input_stream(str(path), compression=compression) as stream:
        while chunk := stream.read(1 << 22):
            expanded += len(chunk)
            limits.check_expansion(stored, expanded)


def _text_rows(kind: str, text: TextIO, reopen: Callable[[], TextIO], source: Source) -> Iterator[Row]:
    if kind in ("csv", "tsv"):
        return delimited_rows(text, reopen, source, "\t" if kind == "tsv" else ",")
    if kind in ("json", "jsonl"):
        with reopen() as head:
            return json_rows(text, head.read(1 << 20), kind)
    return _documents(text, source.records or ("file" if kind == "markdown" else "paragraph"))


def _documents(text: TextIO, unit: str) -> Iterator[Row]:
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(bounded_lines(text), 1):
        if "\0" in line:
            raise BadFile(f"line {number} holds a zero byte, so this is not plain text; save it as UTF-8")
        body = line.rstrip("\r\n")
        blank = not body.strip()
        if unit == "file" or not blank:
            start, size = (start, size + len(line)) if lines else (number, len(line))
            if size > limits.RECORD_CHARACTERS:
                raise BadFile(f"the record at line {start} {limits.TOO_LONG}, or set `records: line`")
            lines.append(body if body == line else body + "\n")
        if lines and (unit == "line" or (unit == "paragraph" and blank)):
            yield start, "".join(lines).removesuffix("\n")
            lines = []
    if lines:
        yield start, "".join(lines) if unit == "file" else "".join(lines).removesuffix("\n")


def _arrow_rows(path: Path, kind: str, on_position: Callable[[int], None]) -> Iterator[Row]:
    size = path.stat().st_size
    with pa.OSFile(str(path)) as stored:
        if kind == "parquet":
            file = pq.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
            groups = range(file.num_row_groups)
            limits.check_expansion(size, sum(file.metadata.row_group(i).total_byte_size for i in groups))
            batches = file.iter_batches(batch_size=32, use_threads=False)
        elif stored.read_at(6, 0) == b"ARROW1":
            stored.seek(0)
            file = pa.ipc.open_file(stored)
            batches = (file.get_batch(i) for i in range(file.num_record_batches))
        else:
            stored.seek(0)
            batches = pa.ipc.open_stream(stored)
        expanded = done = 0
        for batch in batches:
            limits.check_expansion(size, expanded := expanded + batch.nbytes)
            for start in range(0, len(batch), 256):
                rows = batch.slice(start, 256).to_pylist(maps_as_pydicts="lossy")
                yield from ((0, _without_nulls(row)) for row in rows)
            done += len(batch)
            on_position(size * done // file.metadata.num_rows if kind == "parquet" else stored.tell())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
