"""Finds credentials whose form leaves no doubt: known prefixes, private keys, and passwords in URLs.

The prefixes are those of Kingfisher's catalogue. It is given only the words that look random, each by itself:
its rules expect source code and miss a key before a full stop, and those that go by context are not sure.
Only its scanner is used, which never opens a connection.
"""

import re
import string
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lm_assets.data.redaction.detector import Match
from lm_assets.importing import IMPORT_LOCK

LIBRARY = "kingfisher-secret-scanner"

_LOWER, _UPPER, _DIGIT, _JOINER, _OTHER = (1 << bit for bit in range(5))
_ALPHABETS = {
    _LOWER: string.ascii_lowercase,
    _UPPER: string.ascii_uppercase,
    _DIGIT: string.digits,
    _JOINER: "_-",
}
_CLASSES = bytes(
    next((bit for bit, of in _ALPHABETS.items() if chr(byte) in of), _OTHER) for byte in range(256)
)
_WORD_CHARACTERS = "".join([*_ALPHABETS.values(), ".+/~"]).encode()
_EACH_BYTE = 0x01010101
_SHORTEST_KEY, _LONGEST_KEY = 20, 4096
_REST_OF_WORD = re.compile(rb"[\w.+/~-]*=*")
_ESCAPE = re.compile(rb"\\(?:[bfnrt]|u[0-9a-f]{4})|%[0-9A-F]{2}")
_RANDOM = re.compile(rb"[0-9]|[A-Z]{2}[a-z]|[a-z][A-Z]{2}|(?:[a-z][A-Z][a-z]*){5}|A[KS]IA")
_NO_KEY = re.compile(rb"[0-9a-fA-F.-]+|(?:call|toolu)_\w+")
"""A number, a hash, or the id of a tool call."""

# Forms that the catalogue takes only at one exact length, or only beside another part of the credential.
_MORE_PREFIXES = {
    "api-key": rb"sk-(?:[a-z0-9]{2,10}-){0,2}(?=[\w-]*\d)(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{32,}"
    rb"|sk-[0-9a-f]{32,}",
    "aws-access-key": rb"(?:AKIA|ASIA)(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}",
    "huggingface-access-token": rb"hf_(?=\w*[A-Z])[A-Za-z0-9]{34}",
}
_WHOLE_WORD = rb"(?<![A-Za-z0-9])(?:%b)(?![\w-])"
_MORE = {kind: re.compile(_WHOLE_WORD % form) for kind, form in _MORE_PREFIXES.items()}
_ANY_MORE = re.compile(rb"sk-|A[KS]IA|hf_")
_LEAST_VARIETY = 10
"""A key has at least this many different characters, which a stand-in such as `sk-XXXX...` has not."""
_AWS_SECRET = re.compile(rb"(?<![\w/+])(?=[\w/+]*[A-Z])(?=[\w/+]*[a-z])[A-Za-z0-9/+]{40}(?![\w/+=])")
_AWS_SECRET_WITHIN = 300
_KEY_BLOCK = re.compile(rb"-----BEGIN[ A-Z0-9]*PRIVATE KEY[ A-Z]*-----")
_KEY_LINES = re.compile(rb"(?:\s|\\+[nr]){0,20}[A-Za-z0-9+/=]{40,}(?:(?:\r?\n|\\+n)[A-Za-z0-9+/=]{16,})*")
_LONGEST_BLOCK = 20_000
_URL_PASSWORD = re.compile(rb"://[\w.%+~@-]{0,128}:([^\s/\\?#\"'`]{1,256})@[\w\[]")
_STAND_IN = re.compile(
    rb"[<\[{($%*].*|.*[<{].*|.{1,2}|(.)\1*|(?-i:[A-Z_]+)|(?:my|your|the|db|user|test|super)?[_-]?"
    rb"(?:secret[_-]?)?(?:pass(?:word|wd)?|pwd?|secret|token|key|api[_-]?key|bar|test|user|guest|changeme|postgres)",
    re.I,
)
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Credentials:
    """A `Detector`."""

    def screen(self, data: bytes) -> list[int]:
        return [match.start for match in _find(data)]

    def find(self, texts: list[str]) -> Iterator[tuple[str, Match]]:
        # One byte for each character, so that offsets are the text's.
        return ((text, match) for text in texts for match in _find(text.encode("ascii", "replace")))


def _find(data: bytes) -> list[Match]:
    """In any order, and perhaps overlapping. What a text holds is also found in JSON that holds the text."""
    passwords = _URL_PASSWORD.finditer(data) if b"@" in data else ()
    matches = [Match(*url.span(1), "password-in-url") for url in passwords if not _STAND_IN.fullmatch(url[1])]
    if words := list(_random_words(data)):
        matches += [*_catalogued(data, words), *_uncatalogued(data, words), *_private_keys(data)]
    return matches


def _random_words(data: bytes) -> Iterator[tuple[int, int]]:
    """The span of each word that is long enough for a key, and mixes its letters as a key does."""
    done = 0
    for inside in _mixed_stretches(data):
        if inside < done:
            continue
        start = done + len(data[done:inside].rstrip(_WORD_CHARACTERS))
        if start and (escape := _ESCAPE.match(data, start - 1)):
            start = escape.end()
        done = _REST_OF_WORD.match(data, inside).end()  # type: ignore[union-attr]
        word = data[start:done].rstrip(b".")
        if (
            _SHORTEST_KEY <= len(word) <= _LONGEST_KEY
            and _RANDOM.search(word)
            and not _NO_KEY.fullmatch(word)
        ):
            yield start, start + len(word)


def _mixed_stretches(data: bytes) -> list[int]:
    """Where 16 of a key's characters come in a row, with a digit or several capitals among them."""
    fours = np.frombuffer(data.translate(_CLASSES), np.uint32, len(data) // 4)  # Each holds four classes.
    eights = fours[:-1] | fours[1:]
    places = np.flatnonzero(((eights[:-2] | eights[2:]) & _OTHER * _EACH_BYTE) == 0)
    stretches = [fours[places + step] for step in range(4)]
    lower, upper, digits, joiners = (
        sum(np.bitwise_count(four & kind * _EACH_BYTE) for four in stretches)
        for kind in (_LOWER, _UPPER, _DIGIT, _JOINER)
    )
    places = places[(digits > 0) | ((upper >= 4) & ((lower > 0) | (joiners == 0)))]
    return (4 * places[np.diff(places, prepend=-2) > 1]).tolist()


def _catalogued(data: bytes, words: list[tuple[int, int]]) -> Iterator[Match]:
    for finding in _scan(b"\n".join(data[start:end] for start, end in words) + b"\n"):
        start, end = words[finding.location["line"] - 1]
        at = data.find(secret := finding.secret.encode(), start, end)
        # In the middle of Base64, such as an embedded picture, any prefix turns up by chance.
        if at >= 0 and re.search(rb"\A/*\Z|[._-]", data[start:at]):
            yield Match(at, at + len(secret), finding.rule_id.split(".")[1])


def _uncatalogued(data: bytes, words: list[tuple[int, int]]) -> Iterator[Match]:
    for start, end in words:
        word = data[start:end]
        for kind, pattern in _MORE.items() if _ANY_MORE.search(word) else ():
            for key in (key for key in pattern.finditer(word) if len(set(key[0])) >= _LEAST_VARIETY):
                yield Match(start + key.start(), start + key.end(), kind)
                if kind == "aws-access-key":
                    near = max(start - _AWS_SECRET_WITHIN, 0), end + _AWS_SECRET_WITHIN
                    yield from (Match(*secret.span(), kind) for secret in _AWS_SECRET.finditer(data, *near))


def _private_keys(data: bytes) -> Iterator[Match]:
    """A key that was pasted without its end is still a key."""
    starts = [*_KEY_BLOCK.finditer(data)]
    for head, following in zip(starts, [*(m.start() for m in starts[1:]), len(data)], strict=False):
        block = data[head.start() : min(following, head.start() + _LONGEST_BLOCK)]
        keys = [finding.secret for finding in _scan(block) if finding.rule_id.endswith(".private-key")]
        if keys and _KEY_LINES.search(block, 0, len(keys[0])):
            yield Match(head.start(), head.start() + len(keys[0]), "private-key")
        elif lines := _KEY_LINES.match(data, head.end()):
            yield Match(head.start(), lines.end(), "private-key")


def _scan(data: bytes) -> list[Any]:
    with _LOADING:
        scanner = _scanner()
    return [finding for finding in scanner.scan(data) if finding.visible]


@cache
def _scanner() -> Any:
    with IMPORT_LOCK:
        from kingfisher_sdk import Rules, Scanner

    return Scanner(Rules(), base64=False)
