"""Finds e-mail addresses, and phone, card and account numbers, in prose and in JSON."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from lm_assets.data.redaction import personal_numbers
from lm_assets.data.redaction.detector import CONTENT, Match, screened
from lm_assets.data.redaction.personal_numbers import LEAST_DIGITS, UNSURE_PHONE

PLACEHOLDERS = {"email": "[EMAIL]", "phone": "[PHONE]", "card": "[CARD]", "iban": "[IBAN]"}
LIBRARIES = ("phonenumbers", "python-stdnum")

_LETTER = "A-Za-z\u00c0-\u052f"
_DOMAIN = re.compile(rf"@(?!\dx\.)(?:[{_LETTER}0-9-]{{1,63}}\.){{1,8}}[{_LETTER}]{{2,24}}(?![{_LETTER}(])")
_MAILBOX = re.compile(rf"[{_LETTER}0-9][{_LETTER}0-9_.%+'-]*\Z")
_LOGIN = re.compile(r"(?://[^\s/\"]*|\bgit)\Z")
"""What comes before the `@` of a URL."""
_LONGEST_MAILBOX = 64
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[:\[,]\s*+(-?\d++)(?=\s*+[,\]}])')
_FULL_WIDTH_DIGITS = re.compile(rb"\xef\xbc[\x90-\x99]\xef\xbc[\x90-\x99]")
_SEPARATES = np.array([byte > 127 or chr(byte) in " ()./-" for byte in range(256)])
_BESIDE_AT = np.array([byte > 127 or chr(byte).isalnum() for byte in range(256)])
_LONGEST_GAP = 7
"""In bytes, between two digits of a number: a dash between two no-break spaces."""


@dataclass(frozen=True)
class PersonalData:
    """A `Detector` of these kinds."""

    kinds: frozenset[str] = frozenset(PLACEHOLDERS)

    def screen(self, data: bytes) -> list[int]:
        codes = np.frombuffer(data, np.uint8)
        signs = np.flatnonzero(codes[1:-1] == ord("@")) + 1
        signs = signs[(codes[signs - 1] != ord(" ")) & _BESIDE_AT[codes[signs + 1]]]
        wide = [] if data.isascii() else [digits.start() for digits in _FULL_WIDTH_DIGITS.finditer(data)]
        return [*signs.tolist(), *_long_numbers(codes).tolist(), *wide]

    def find(self, texts: list[str]) -> Iterator[tuple[str, Match]]:
        """The texts are searched as one, since a key such as `phone` says what the value after it is."""
        starts = [0, *accumulate(len(text) + 1 for text in texts)]
        bare_numbers: dict[int, dict[int, int]] = {}
        for match in (match for match in _find("\n".join(texts)) if match.kind in self.kinds):
            text = texts[at := bisect_right(starts, match.start) - 1]
            start, end, replacement = (
                match.start - starts[at],
                match.end - starts[at],
                PLACEHOLDERS[match.kind],
            )
            if at not in bare_numbers:
                bare_numbers[at] = _json_numbers(text)
            if end in bare_numbers[at]:
                start, replacement = bare_numbers[at][end], json.dumps(replacement)
            yield text, Match(start, end, match.kind, replacement)


def rows_with_personal_data(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """The `row` and the `kinds` of each row of a corpus that holds any."""
    kinds: dict[int, set[str]] = {}
    if suspects := screened(batch, PersonalData()):
        for record in batch.take(suspects).to_pylist():
            for match in _find("\n".join(record[name] for name in CONTENT if record[name])):
                kinds.setdefault(record["row"], set()).add(match.kind)
    return [{"row": row, "kinds": sorted(held)} for row, held in kinds.items()]


def _long_numbers(codes: np.ndarray) -> np.ndarray:
    """Where enough digits follow each other, with only spaces and punctuation between them."""
    digits = np.flatnonzero(codes - np.uint8(ord("0")) < 10)
    gaps = np.diff(digits) - 1
    separated = _SEPARATES[codes[digits[:-1] + 1]] & _SEPARATES[codes[digits[1:] - 1]]
    firsts = np.flatnonzero(np.append(True, (gaps > 0) & ~(separated & (gaps <= _LONGEST_GAP))))
    return digits[firsts[np.diff(firsts, append=len(digits)) >= LEAST_DIGITS]]


def _find(written: str) -> list[Match]:
    """In order. Of matches that overlap, the first is kept."""
    text, place = _unescaped(written)
    found = [*_addresses(text), *personal_numbers.find(text)]

    def last_digits(match: Match) -> str:
        return re.sub(r"\D", "", unicodedata.normalize("NFKC", text[match.start : match.end]))[-LEAST_DIGITS:]

    # An answer often repeats the prompt's number, without the spaces or the words that gave it away.
    phones = {last_digits(match) for match in found if match.kind == "phone"}
    matches, done = [], 0
    for match in sorted(found, key=lambda match: (match.start, match.kind == UNSURE_PHONE)):
        if match.start >= done and (match.kind != UNSURE_PHONE or (phones and last_digits(match) in phones)):
            kind = "phone" if match.kind == UNSURE_PHONE else match.kind
            matches.append(Match(place(match.start), place(match.end), kind))
            done = match.end
    return matches


def _addresses(text: str) -> Iterator[Match]:
    for domain in _DOMAIN.finditer(text):
        before = max(domain.start() - _LONGEST_MAILBOX, 0), domain.start()
        if (mailbox := _MAILBOX.search(text, *before)) and not _LOGIN.search(text, *before):
            yield Match(mailbox.start(), domain.end(), "email")


def _unescaped(written: str) -> tuple[str, Callable[[int], int]]:
    """The text with JSON's escapes read, and a function from a place in it to that place as written."""
    places, saved = list[int](), [0]

    def read(escape: re.Match[str]) -> str:
        places.append(escape.start() - saved[-1])
        saved.append(saved[-1] + len(escape[0]) - 1)
        return chr(int(escape[0][2:], 16)) if escape[0][1] == "u" else escape[0][1].strip("bfnrt") or "\n"

    return _ESCAPE.sub(read, written), lambda place: place + saved[bisect_left(places, place)]


def _json_numbers(text: str) -> dict[int, int]:
    """The start of each whole number that is a JSON value, by its end. Its placeholder needs quotes."""
    tokens = _STRING_OR_NUMBER.finditer(text) if "{" in text or "[" in text else ()
    return {token.end(1): token.start(1) for token in tokens if token[1]}
