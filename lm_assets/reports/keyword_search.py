"""Scores texts by the words that they share with a query, with BM25."""

import re
from collections.abc import Iterable

import bm25s
import numpy as np
from numpy.typing import NDArray

# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def keyword_scores(texts: Iterable[str], query: str) -> NDArray[np.float32]:
    vocabulary: dict[str, int] = {}
    numbered = [[vocabulary.setdefault(word, len(vocabulary)) for word in _words(text)] for text in texts]
    if not (asked := [vocabulary[word] for word in _words(query) if word in vocabulary]):
        return np.zeros(len(numbered), np.float32)
    index = bm25s.BM25()
    index.index((numbered, vocabulary), show_progress=False)
    return index.get_scores_from_ids(asked)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
