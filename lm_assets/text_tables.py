"""Lays text out for a terminal or a page. A table is a list of rows, of which the first is the header."""

import re
import textwrap
import unicodedata

from lm_assets.progress import printable

PAGE_WIDTH = 120
"""The columns of fixed-width text that fit in one of the UI's dialogs, in a window 1,440 pixels wide."""
_CELL_WIDTH = 40
_CELL_PADDING = 3
_ZERO_WIDTH_SPACE = "\u200b"


def display_width(text: str) -> int:
    """The columns that the text takes in a fixed-width font, where Chinese characters and emoji take two."""
    if text.isascii():
        return len(text)
    spacing = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)


def wrapped(line: str, width: int) -> list[str]:
    """The line in pieces no wider than `width`, broken at spaces where it can be. Tabs become spaces."""
    characters = width if display_width(line) <= len(line) else width // 2
    return textwrap.wrap(line, characters, drop_whitespace=False, break_on_hyphens=False) or [""]


def aligned(rows: list[list[str]]) -> str:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in cells)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - display_width(cell))


def markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(map(literal, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|-" * len(rows[0]) + "|", *lines[1:]])


def paged_markdown(rows: list[list[str]]) -> str:
    """The columns in as many tables as it takes to fit the page. Each table repeats the first column."""
    # A browser breaks a long word only where it has a zero-width space.
    rows = [[_ZERO_WIDTH_SPACE.join(wrapped(printable(cell), _CELL_WIDTH)) for cell in row] for row in rows]
    widths = [min(max(map(display_width, cells)), _CELL_WIDTH) for cells in zip(*rows, strict=True)]
    tables = [[0]]
    for column in range(1, len(widths)):
        if sum(widths[at] + _CELL_PADDING for at in (*tables[-1], column)) > PAGE_WIDTH:
            tables.append([0])
        tables[-1].append(column)
    return "\n\n---\n\n".join(markdown([[row[at] for at in columns] for row in rows]) for columns in tables)


def literal(text: str) -> str:
    """A user's text, with nothing left that Markdown would obey."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text).replace("\n", " "))


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
