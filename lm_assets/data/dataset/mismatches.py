"""Mismatched pairs of prompt and answer, from which KTO estimates its KL reference point."""

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.dataset.index import Examples, Segment

_SEARCHED = 64


def mismatched(examples: Examples, index: int) -> list[Segment]:
    """A row's prompt, then each answer of the next row that has another prompt.

    That row follows from the data alone, so no seed, step or micro-batch changes it.
    """
    prompt = _prompt(examples[index])
    for offset in range(1, min(len(examples), _SEARCHED + 1)):
        if not np.array_equal(_prompt(other := examples[(index + offset) % len(examples)]), prompt):
            answers = {segment.side: segment for segment in other}
            return [_after(prompt, answer, examples.max_length) for answer in answers.values()]
    return []


def _prompt(row: list[Segment]) -> NDArray[np.int64]:
    return row[0].ids[: row[0].mask.argmax()]


def _after(prompt: NDArray[np.int64], answer: Segment, length: int) -> Segment:
    start = answer.mask.argmax()
    mask = np.concatenate([np.zeros(len(prompt), bool), answer.mask[start:]])
    return Segment(np.concatenate([prompt, answer.ids[start:]])[:length], mask[:length])
