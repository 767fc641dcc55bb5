"""Reads lines without trusting them to be short."""

from collections.abc import Iterator
from typing import Any, TextIO

from lm_assets.data import limits

Row = tuple[int, Any]
"""The line that a row starts on (0 where there are no lines), and its value or a `BadRow`."""


def bounded_lines(text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(limits.RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > limits.RECORD_CHARACTERS:
            raise limits.BadFile(f"line {number} {limits.TOO_LONG}")
        yield line
