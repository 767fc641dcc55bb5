"""Streams the rows of a source file, whatever its type."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from lm_assets.data import limits
from lm_assets.data.limits import BadFile, Row, bounded_lines
from lm_assets.data.readers import documents
from lm_assets.data.readers.columnar import columnar_rows
from lm_assets.data.readers.file_types import TYPES_READ, file_kind
from lm_assets.data.readers.json_rows import json_rows
from lm_assets.data.readers.tables import delimited_rows, sheet_rows
from lm_assets.errors import first_line
from lm_assets.progress import Log
from lm_assets.recipe.schema import Source

_BINARY = ("parquet", "arrow", "xlsx", "pdf", "docx")


def read_rows(
    path: Path, source: Source, on_position: Callable[[int], None], log: Log = lambda line: None
) -> Iterator[Row]:
    """Yields a file's rows. `on_position` gets the bytes read so far, and `log` the parts with no text."""
    kind, compression = file_kind(path)
    if kind is None or (compression and kind in _BINARY):
        raise BadFile(f"is not a type that is read; save it as one of {TYPES_READ}")
    if kind != "xlsx" and re.search("[\udc80-\udcff]", str(path)):
        raise BadFile("its name, or that of a folder above it, is not valid UTF-8; rename it")
    try:
        if kind == "xlsx":
            yield from sheet_rows(path, source)
        elif kind in ("parquet", "arrow"):
            yield from columnar_rows(path, kind, on_position)
        elif kind in ("pdf", "docx", "html"):
            text = io.StringIO(_extracted(path, source, log), newline="")
            yield from ((0, record) for _, record in _texts(text, source.records or "file"))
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


def _extracted(path: Path, source: Source, log: Log) -> str:
    kind, compression = file_kind(path)
    documents.reader_libraries(path, path.name)
    if kind != "html":
        return documents.pdf_text(path, log) if kind == "pdf" else documents.docx_text(path, log)
    with pa.input_stream(str(path), compression=compression) as stream:
        content = stream.read(limits.RECORD_CHARACTERS + 1)
    if len(content) > limits.RECORD_CHARACTERS:
        raise BadFile(limits.TOO_LONG)
    limits.check_tags(path.stat().st_size, content.count(b"<"))
    return documents.html_text(content, source.encoding)


def _open_text(path: Path, compression: str | None, encoding: str | None, stored: Any = None) -> TextIO:
    stream = io.BufferedReader(pa.input_stream(stored or str(path), compression=compression))
    # This tells UTF-8, UTF-16 and UTF-32 apart by their first bytes. A statistical guess misreads UTF-8.
    encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
    # Undecodable bytes survive as surrogates, so that the error can name their row.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")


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
    return _texts(text, source.records or ("paragraph" if kind == "text" else "file"))


def _texts(text: TextIO, unit: str) -> Iterator[Row]:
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
