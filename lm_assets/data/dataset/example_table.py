"""The example table's format. It says which bytes of the shards make each example, and copies no token.

A split's file starts with a slot of one width for each example, so that any can be read alone. A slot holds
the example's entry, or points to where a longer entry lies after the slots. Each part has a checksum.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypedDict

import numpy as np

from lm_assets.data.dataset.index import Segment
from lm_assets.data.tokenizing.sides import Side

VERSION = 1
TOKEN = np.dtype("<u4")
WORD, POINTER = struct.Struct("<I"), struct.Struct("<Q")
"""A checksum or a length, and a place in the file."""


class Layout(TypedDict):
    examples: int
    room: int
    """The bytes that a slot has for an entry, after its checksum and the entry's length."""


class Span(NamedTuple):
    """Bytes of a shard's file."""

    shard: int
    start: int
    size: int


@dataclass(frozen=True)
class Entry:
    checksum: int
    """The CRC of the spans' bytes, which are the segments' ids end to end."""
    spans: list[Span]
    masks: list[tuple[int, list[int]]]
    """Each segment's side, and the lengths of its stretches without and with targets, in turn."""
    row: int = 0
    context: bytes = b""
    """Only a prompt has these two."""

    def encode(self) -> bytes:
        numbers = [self.checksum, self.row, len(self.spans), *(n for span in self.spans for n in span)]
        numbers += [len(self.masks), *(n for side, runs in self.masks for n in (side, len(runs), *runs))]
        return b"".join(map(_varint, numbers)) + self.context

    @classmethod
    def decode(cls, encoded: bytes) -> "Entry":
        numbers = _varints(rest := iter(encoded))
        checksum, row = islice(numbers, 2)
        spans = [Span(*islice(numbers, 3)) for _ in range(next(numbers))]
        masks = [(next(numbers), [*islice(numbers, next(numbers))]) for _ in range(next(numbers))]
        return cls(checksum, spans, masks, row, bytes(rest))

    def segments(self, content: bytes) -> list[Segment]:
        masks = [np.repeat(np.arange(len(runs)) % 2 == 1, runs) for _, runs in self.masks]
        ids = np.split(np.frombuffer(content, TOKEN).astype(np.int64), np.cumsum([*map(len, masks)])[:-1])
        return [Segment(ids[at], masks[at], Side(side)) for at, (side, _) in enumerate(self.masks)]


def table_file(split: str) -> str:
    return f"{split}.table"


def slot_bytes(capacity: int) -> int:
    return 2 * WORD.size + capacity


def with_checksum(content: bytes, index: int) -> bytes:
    """Prefixes a checksum that includes the example's index, so that another example's bytes fail it."""
    return WORD.pack(zlib.crc32(content, index)) + content


def verified(stored: bytes, index: int) -> bytes | None:
    content = stored[WORD.size :]
    return content if content and with_checksum(content, index) == stored else None


def _varint(number: int) -> bytes:
    """Seven bits to a byte. The eighth says that more follow."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _varints(encoded: Iterator[int]) -> Iterator[int]:
    number = shift = 0
    for byte in encoded:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield number
            number = shift = 0
