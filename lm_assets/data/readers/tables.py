"""Streams CSV, TSV and xlsx files, finding the header under any title."""

import csv
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from lm_assets.data import limits
from lm_assets.data.limits import BadFile, BadRow, Row, bounded_lines
from lm_assets.data.records.fields import field_name, known_fields
from lm_assets.errors import first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.recipe.schema import Source

_HEADER_WITHIN = 30
_NO_DELIMITER = "\0"

csv.field_size_limit(limits.RECORD_CHARACTERS)


def delimited_rows(text: TextIO, reopen: Callable[[], TextIO], source: Source, usual: str) -> Iterator[Row]:
    with reopen() as start:
        head = start.read(1 << 18).replace(_NO_DELIMITER, "")
    candidates = []
    for delimiter in (usual, ",", ";", "\t", "|"):
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, cells) for cells in islice(reader, _HEADER_WITHIN)]
        if rows:
            score, index = _header([cells for _, cells in rows], source)
            candidates.append((score, delimiter, rows[index - 1][0] if index else 0, len(rows[index][1])))
    if not candidates:
        return
    _, delimiter, skip, width = max(candidates, key=lambda candidate: candidate[0])
    header = next(islice(io.StringIO(head, newline=""), skip, None))
    dialect: dict[str, Any] = {
        # With one column, a comma can only be part of the text.
        "delimiter": delimiter if width > 1 else _NO_DELIMITER,
        "skipinitialspace": 0 < header.count(delimiter) == header.count(delimiter + " "),
        "strict": True,
    }
    if (usual == "\t" or delimiter == "\t") and not _parses(reopen, skip, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # Many programs write TSV with no quoting at all.
    yield from _records(_cells(text, skip, dialect))


def _cells(text: TextIO, skip: int, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(islice(bounded_lines(text), skip, None), **dialect), skip + 1
    try:
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise BadFile(f"the row at line {line} {limits.TOO_LONG}") from None
        raise BadFile(
            f"the row at line {line} has an unmatched quote ({error}); "
            'put the cell in quotes, and write a quote inside it as ""'
        ) from None


def _parses(reopen: Callable[[], TextIO], skip: int, dialect: dict[str, Any]) -> bool:
    with reopen() as text:
        try:
            return all(_cells(text, skip, dialect))
        except BadFile:
            return False


def sheet_rows(path: Path, source: Source) -> Iterator[Row]:
    with IMPORT_LOCK:
        import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_archive(path.stat().st_size, archive)
            # Some writers save 0 for each formula, and ask that it be worked out on opening.
            contents = [archive.read(name) for name in archive.namelist() if name == "xl/workbook.xml"]
            stale = re.search(b'fullCalcOnLoad="(1|true)"', b"".join(contents)) is not None
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(path, read_only=True)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        KeyError,
        SyntaxError,
        ValueError,
    ) as error:
        raise BadFile(f"is not a workbook ({first_line(error)}); save it again as .xlsx") from None
    try:
        tables = {}
        for sheet in book.worksheets:
            chosen = field_name(sheet.title) == field_name(source.sheet) if source.sheet else None
            if chosen or (chosen is None and sheet.sheet_state == "visible"):
                rows = _sheet_cells(sheet, formulas[sheet.title], stale)
                head = list(islice(rows, _HEADER_WITHIN))
                if any(any(cells) for _, cells in head):
                    score, index = _header([cells for _, cells in head], source)
                    tables[sheet.title] = (score[0], chain(head[index:], rows))
        names = [name for name, (known, _) in tables.items() if known] or list(tables)
        if len(names) > 1 or (source.sheet and not names):
            raise BadFile(
                f"has the sheets {', '.join(book.sheetnames)}; "
                f"name one with data in the source, as in `sheet: {(names or book.sheetnames)[0]}`"
            )
        for name in names:
            yield from _records(tables[name][1])
    finally:
        book.close()
        formulas.close()


def _sheet_cells(sheet: Any, formulas: Any, stale: bool) -> Iterator[Row]:
    """Yields a sheet's rows. Its formulas take a second pass, made only where a value may be missing."""
    sheet.reset_dimensions()
    formulas.reset_dimensions()
    formula_rows, reached = formulas.iter_rows(), 0
    empty = filled = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > limits.SHEET_ROWS:
            raise BadFile(f"has a row past the limit of {limits.SHEET_ROWS:,}, which is Excel's; remove it")
        if not row:
            yield number, []
            continue
        cells = [_displayed(cell) for cell in row]
        empty, filled = empty + (blank := cells.count("")), filled + len(cells) - blank
        limits.check_empty_cells(empty, filled)
        doubtful = [
            at
            for at, cell in enumerate(row)
            if hasattr(cell, "row")
            and cell.data_type == "n"
            and (cell.value is None or (stale and not cell.value))
        ]
        if doubtful:
            formula_cells, reached = next(islice(formula_rows, number - reached - 1, None)), number
            for at in (at for at in doubtful if formula_cells[at].data_type == "f"):
                cells[at] = BadRow(
                    f"cell {row[at].coordinate} holds a formula with no saved value",
                    "open and save the workbook in a spreadsheet program",
                )
        yield number, cells


def _displayed(cell: Any) -> str | BadRow:
    """A cell's value as its author sees it."""
    value = cell.value
    if cell.data_type == "e":
        return BadRow(f"cell {cell.coordinate} holds the error {value}", "mend it")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if percent := re.fullmatch(r"0(?:\.(0+))?%", cell.number_format):
            return f"{value:.{len(percent[1] or '')}%}"
        return f"{value:.15g}".zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    if value is None:
        return ""
    # Excel writes a control character, such as a carriage return, as _x000D_.
    return re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), str(value))


def _header(rows: list[list[Any]], source: Source) -> tuple[tuple[int, int], int]:
    """The header's score and index: the first row with the most known fields, or else the first wide row."""
    known = known_fields(source.columns)
    names = [{field_name(cell) for cell in cells} - {""} for cells in rows]
    widest = max(len(cells) for cells in names)
    # A row of data may hold the word "text", but a header has no other row as wide above it.
    scores = [
        (len(cells & known) if all(len(above) < max(len(cells), 2) for above in names[:i]) else 0, len(cells))
        for i, cells in enumerate(names)
    ]
    if any(known for known, _ in scores):
        return max(scores), scores.index(max(scores))
    first = next(i for i, cells in enumerate(names) if len(cells) * 2 > widest or not widest)
    return scores[first], first


def _records(rows: Iterator[Row]) -> Iterator[Row]:
    header = [str(cell).strip() for cell in next(rows, (0, []))[1]]
    names = Counter(map(field_name, header))
    if repeated := next((name for name, count in names.items() if name and count > 1), None):
        raise BadFile(f"has two columns called `{repeated}`; rename one")
    missing = written = 0
    for line, cells in rows:
        if not any(str(cell).strip(" \t\x1a") for cell in cells) or (len(header) > 1 and cells == header):
            continue
        written += len(cells)
        if len(cells) < len(header):
            limits.check_empty_cells(missing := missing + len(header) - len(cells), written)
        if any(str(cell).strip() for cell in cells[len(header) :]):
            problem = f"has {len(cells)} cells under {len(header)} headings; put text that holds the "
            yield line, BadRow(problem + "separator in quotes, or add the heading")
        else:
            padded = chain(cells, [""] * len(header))
            yield line, {name: cell for name, cell in zip(header, padded, strict=False) if name}
