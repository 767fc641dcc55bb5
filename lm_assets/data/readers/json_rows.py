"""Streams JSON: a record on each line, an array of records, or records one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from lm_assets.data import limits
from lm_assets.data.limits import BadFile, BadRow, Row, bounded_lines

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPER = re.compile(
    r'\s*\{(\s*"[^"]*"\s*:\s*("[^"]*"|[\w.+-]+)\s*,)*?\s*"(data|records|rows|examples|items|train)"\s*:\s*(?=\[)',
    re.I,
)


class JsonLine(NamedTuple):
    """A line left unparsed, so that a large file's lines are parsed on every core."""

    text: str

    def parse(self) -> Any:
        try:
            value = _DECODER.decode(self.text.lstrip("\ufeff").rstrip().removesuffix(","))
        except RecursionError:
            raise BadRow(limits.TOO_DEEP) from None
        except ValueError as error:
            raise BadRow(f"is not valid JSON ({_cause(error)})", "mend or remove the row") from None
        if self.text.count("{") + self.text.count("[") > limits.NESTING:
            limits.check_nesting(value)
        return value


def row_value(raw: Any) -> Any:
    """The value of a row from `read_rows`. Raises `BadRow` if the row could not be read."""
    if isinstance(raw, BadRow):
        raise raw
    return raw.parse() if isinstance(raw, JsonLine) else raw


def json_rows(text: TextIO, head: str, kind: str) -> Iterator[Row]:
    first, _, rest = head.strip().partition("\n")
    wrapper = _WRAPPER.match(head)
    try:
        JsonLine(first).parse()
        by_line = bool(rest) or not (first.startswith("[") or wrapper)
    except BadRow:
        by_line = kind == "jsonl" and not first.startswith("[") and first.strip() != "{"
    if by_line:
        lines = enumerate(bounded_lines(text), 1)
        return ((number, JsonLine(line)) for number, line in lines if not _GAP.fullmatch(line))
    return _values(text, wrapper.end() if wrapper else 0)


def _values(text: TextIO, skip: int) -> Iterator[Row]:
    line = 1 + text.read(skip).count("\n")
    buffer, at, ended, in_array = "", 0, False, False
    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            if in_array and skip:
                if "[" in buffer[at:] + text.read(1 << 20):
                    raise BadFile("holds more than one list; save the records to train on by themselves")
                return
            in_array, at = not in_array, at + 1
            continue
        if ended and at == len(buffer):
            if in_array:
                raise BadFile("ends before its closing `]`, so it may be cut short; save it again")
            return
        try:
            value, end = _DECODER.raw_decode(buffer, at)
            limits.check_nesting(value)
        except (RecursionError, BadRow):
            raise BadFile(f"the record at line {line} {limits.TOO_DEEP}") from None
        except ValueError as error:
            position = getattr(error, "pos", at)
            incomplete = position > len(buffer) - 16 or "Unterminated" in str(error)
            if ended or not incomplete:
                line += buffer.count("\n", at, position)
                raise BadFile(f"line {line} is not valid JSON ({_cause(error)}); mend it") from None
            if len(buffer) - at > limits.RECORD_CHARACTERS:
                raise BadFile(f"the record at line {line} {limits.TOO_LONG}") from None
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more
        else:
            yield line, value
            line, at = line + buffer.count("\n", at, end), end


def _cause(error: ValueError) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)[:80]
