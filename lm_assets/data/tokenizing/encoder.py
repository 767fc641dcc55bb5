"""Turns text into ids: with fastokens where it agrees with `tokenizers`, which is the reference."""

import json
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import fastokens
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lm_assets.data.tokenizing.chat_template import Span

Ids = NDArray[np.uint32]

_PROBE_TEXT = "It's  3.14159,\tnaïve e\u0301 \u00a0 世界 🙂\r\n\n\n   x  \n'S I'LL 1234567 ＡＢ ﬁ "  # noqa: RUF001
_SAMPLE_EVERY = 400
_SAMPLE_CHARACTERS = 2_000


def span_mask(starts: NDArray, ends: NDArray, spans: list[Span]) -> NDArray[np.bool_]:
    """A token that reaches into a span is a target, even if it starts before."""
    mask = np.zeros(len(starts), bool)
    for start, end in spans:
        mask[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return mask


def _in_bytes(text: str, spans: list[Span]) -> list[Span]:
    """Converts sorted, disjoint character spans to UTF-8 byte spans."""
    cuts = [0, *(cut for span in spans for cut in span)]
    offsets = list(accumulate(len(text[start:end].encode()) for start, end in pairwise(cuts)))
    return list(zip(offsets[::2], offsets[1::2], strict=True))


class Encoder:
    def __init__(self, description: str) -> None:
        self.description = json.loads(description)
        self.description |= {"post_processor": None, "truncation": None, "padding": None}
        self.reference = Tokenizer.from_str(json.dumps(self.description))
        added = [token["content"] for token in self.description["added_tokens"]]
        self.fast: Any = None
        try:
            self.fast = fastokens.Tokenizer.from_json_str(json.dumps(self.description))
        except Exception:  # It does not support every tokenizer.
            return
        probes = [_PROBE_TEXT, *(f"{token}a {token} b\n{token}\n" for token in added[:50] + added[-50:])]
        if not self._agrees(probes):
            self.fast = None

    def ids(self, texts: list[str]) -> tuple[list[Ids], int]:
        """Each text's ids, and how many texts the fast backend took."""
        fast = self._fast_ids(texts)
        rest = iter(self._reference_ids([text for text, ids in zip(texts, fast, strict=True) if ids is None]))
        return [next(rest) if ids is None else ids for ids in fast], sum(ids is not None for ids in fast)

    def masked(self, texts: list[str], spans: list[list[Span]]) -> tuple[list[tuple[Ids, NDArray]], int]:
        """Ids with a loss mask, and how many texts the fast backend took."""
        widths = self._byte_widths
        fast = [None] * len(texts) if widths is None else self._fast_ids(texts)
        results, fast_count = [], 0
        for text, targets, ids in zip(texts, spans, fast, strict=True):
            if widths is not None and ids is not None and widths[ids].sum() == len(text.encode()):
                ends = np.cumsum(widths[ids])
                starts, fast_count = ends - widths[ids], fast_count + 1
                if not text.isascii():
                    targets = _in_bytes(text, targets)
            else:
                encoding = self.reference.encode(text, add_special_tokens=False)
                ids = np.array(encoding.ids, np.uint32)
                starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            results.append((ids, span_mask(starts, ends, targets)))
        return results, fast_count

    @cached_property
    def _byte_widths(self) -> NDArray | None:
        """fastokens gives no offsets, but a byte-level token is as wide as its name is long."""
        if (self.description["decoder"] or {}).get("type") != "ByteLevel":
            return None
        vocabulary = self.reference.get_vocab()
        widths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        widths[list(vocabulary.values())] = [len(token) for token in vocabulary]
        for token in self.description["added_tokens"]:
            widths[token["id"]] = len(token["content"].encode())
        return widths

    def _reference_ids(self, texts: list[str]) -> list[Ids]:
        encodings = self.reference.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _fast_ids(self, texts: list[str]) -> list[Ids | None]:
        sample = [text[:_SAMPLE_CHARACTERS] for text in texts[:4] + texts[_SAMPLE_EVERY::_SAMPLE_EVERY]]
        if self.fast and not self._agrees(sample):
            self.fast = None
        return self._unchecked(texts) if self.fast and texts else [None] * len(texts)

    def _agrees(self, texts: list[str]) -> bool:
        pairs = zip(self._unchecked(texts), self._reference_ids(texts), strict=True) if texts else ()
        return all(fast is None or np.array_equal(fast, reference) for fast, reference in pairs)

    def _unchecked(self, texts: list[str]) -> list[Ids | None]:
        try:
            ids, offsets = self.fast.encode_batch_flat(texts, add_special_tokens=False)
        except Exception:  # A byte that the vocabulary lacks. Halving finds the texts that hold one.
            half = len(texts) // 2
            return self._unchecked(texts[:half]) + self._unchecked(texts[half:]) if half else [None]
        flat, edges = np.frombuffer(ids, np.uint32), np.frombuffer(offsets, np.uint64).tolist()
        return [flat[edges[i] : edges[i + 1]] for i in range(len(texts))]
