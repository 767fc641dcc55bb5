"""The largest input that is read. Anything past these is refused before it can exhaust memory."""

import zipfile
from collections.abc import Iterator
from typing import Any, TextIO

RECORD_CHARACTERS = 32_000_000
NESTING = 100
MESSAGES = 2_000
IMAGES = 1_000
IMAGE_PIXELS, IMAGE_BYTES = 64_000_000, 200_000_000
# A compressed file is refused only if it exceeds both.
EXPANDED_BYTES = 256_000_000
EXPANSION = 200
# So is a document or a workbook with more markup than both of these, and a table with more empty cells.
TAGS, TAGS_PER_BYTE = 200_000, 8
EMPTY_CELLS, EMPTY_PER_FILLED = 5_000_000, 100
SHEET_ROWS = 1_048_576
DOCX_TAGS = 3_000_000
NUMBERED_ITEMS = 10_000

TOO_LONG = f"is longer than the limit of {RECORD_CHARACTERS:,} characters; split it"
TOO_DEEP = f"is nested deeper than the limit of {NESTING} levels; flatten it"


class BadFile(Exception):
    """The rest of a file cannot be read. The message gives the cause and the fix."""


class BadRow(Exception):
    """One record cannot be used. Its text is the cause, and then the fix."""

    def __init__(self, cause: str, fix: str = "", columns: dict[str, str] | None = None) -> None:
        super().__init__(cause, fix, columns)
        self.cause, self.fix = cause, fix
        self.columns = columns
        """The roles for fields that the fix suggests, for callers that take them in another form."""

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


Row = tuple[int, Any]
"""The line that a row starts on (0 where there are no lines), and its value or a `BadRow`."""


def bounded_lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > RECORD_CHARACTERS:
            raise BadFile(f"line {number} {TOO_LONG}")
        yield line


def check_expansion(stored: int, expanded: int) -> None:
    if expanded > max(EXPANDED_BYTES, EXPANSION * stored):
        raise BadFile(
            f"expands to more than the limit of {EXPANSION} times its size; "
            "if that is intended, save it uncompressed"
        )


def check_archive(stored: int, archive: zipfile.ZipFile) -> int:
    """For a .docx or an .xlsx, whose reading takes time for each tag, however empty. Returns their number."""
    check_expansion(stored, sum(part.file_size for part in archive.infolist()))
    tags = 0
    for part in archive.infolist():
        with archive.open(part) as content:
            while chunk := content.read(1 << 22):
                check_tags(stored, tags := tags + chunk.count(b"<"))
    return tags


def check_tags(stored: int, tags: int) -> None:
    if tags > max(TAGS, TAGS_PER_BYTE * stored):
        raise BadFile(
            f"has more than the limit of {TAGS_PER_BYTE} tags for each of its bytes; remove its empty "
            "paragraphs or cells, or save it as text or CSV"
        )


def check_empty_cells(empty: int, filled: int) -> None:
    if empty > max(EMPTY_CELLS, EMPTY_PER_FILLED * filled):
        raise BadFile(
            f"has more than the limit of {EMPTY_PER_FILLED} empty cells for each filled one; remove its "
            "empty rows and columns"
        )


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    raise BadRow(TOO_DEEP)
