"""Finds records that nearly repeat each other, or that overlap an evaluation set."""

import re
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.records.record import Record, images_of

NEAR = 0.8
"""The share of word triples, among all that two records have, which makes them near duplicates."""
OVERLAP_WORDS = 13

_BANDS, _ROWS = 32, 6
_MULTIPLIERS = np.random.RandomState(0).randint(0, 2**63, _BANDS * _ROWS, np.uint64) * 2 + 1
_MIX = np.uint64(0x9E3779B97F4A7C15)
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


def _parts(record: Record) -> list[str]:
    """The texts to compare. A system message is left out, since a whole dataset may share one."""
    turns = [message for message in record.messages or () if message["role"] != "system"]
    return [f"{turn['content']} {turn.get('tool_calls', '')}" for turn in turns] or [record.text or ""]


def _grams(text: str, size: int, record: Record) -> NDArray[np.uint64]:
    """A hash of each run of `size` words, or of the whole text where it is shorter.

    The same words about other images have other hashes.
    """
    images = sum(int(image["sha256"][:16], 16) for image in images_of(record.messages)) % 2**64
    words = np.array([zlib.crc32(w.encode()) for w in _WORD.findall(text.casefold()) or [text]], np.uint64)
    size = min(size, len(words))
    grams = np.full(len(words) - size + 1, images, np.uint64)
    for offset in range(size):
        grams = (grams + words[offset : offset + len(grams)]) * _MIX
        grams ^= grams >> np.uint64(29)
    return grams


def signature(record: Record) -> NDArray[np.uint16]:
    """A MinHash: two records agree in about as large a share of it as of their word triples."""
    grams = _grams(" ".join(_parts(record)), 3, record)
    lowest = [(grams[i : i + 4096, None] * _MULTIPLIERS).min(0) for i in range(0, len(grams), 4096)]
    return (np.min(lowest, axis=0) >> np.uint64(24)).astype(np.uint16)


def near_duplicates(signatures: NDArray[np.uint16]) -> NDArray[np.bool_]:
    """Marks each record that nearly repeats one before it."""
    repeats = np.zeros(len(signatures), bool)
    for band in range(_BANDS):
        keys = (signatures[:, band * _ROWS : (band + 1) * _ROWS] * _MULTIPLIERS[:_ROWS]).sum(1)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        later = np.flatnonzero((first[group] != np.arange(len(keys))) & ~repeats)
        repeats[later] = (signatures[later] == signatures[first[group[later]]]).mean(1) >= NEAR
    return repeats


class EvaluationSet:
    def __init__(self, records: Iterable[Record]) -> None:
        grams = [np.zeros(1, np.uint64)]
        for record in records:
            # A short answer such as "Yes" proves nothing; a short question does, if it is matched whole.
            first, *others = _parts(record)
            long = [part for part in others if len(_WORD.findall(part)) >= OVERLAP_WORDS]
            grams += [_grams(part, OVERLAP_WORDS, record) for part in (first, *long)]
        self.grams = np.unique(np.concatenate(grams))

    def overlaps(self, record: Record) -> bool:
        grams = np.concatenate([_grams(part, OVERLAP_WORDS, record) for part in _parts(record)])
        return bool((self.grams[self.grams.searchsorted(grams) % len(self.grams)] == grams).any())
