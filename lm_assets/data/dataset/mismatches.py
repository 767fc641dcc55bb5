"""Mismatched pairs of prompt and answer, from which KTO estimates its KL reference point."""

import numpy as np

from lm_assets.data.dataset.index import Examples, Segment

_SEARCHED = 64


def mismatched(examples: Examples, index: int) -> list[Segment]:
    """A row's prompt, then each answer of the next row that has another prompt.

    That row follows from the data alone, so no seed, step or micro-batch changes it.
    """
    prompt = _prompt(examples[index])
    for offset in range(1, min(len(examples), _SEARCHED + 1)):
        other = examples[(index + offset) % len(examples)]
        if not np.array_equal(_prompt(other).keyed_ids, prompt.keyed_ids):
            answers = {segment.side: segment for segment in other}
            return [_after(prompt, answer).cut(0, examples.max_length) for answer in answers.values()]
    return []


def _prompt(row: list[Segment]) -> Segment:
    return row[0].cut(0, int(row[0].mask.argmax()))


def _after(prompt: Segment, row: Segment) -> Segment:
    answer = row.cut(int(row.mask.argmax()), len(row.ids))
    ids, mask = np.concatenate([prompt.ids, answer.ids]), np.concatenate([prompt.mask, answer.mask])
    return Segment(
        ids, mask, media=(*prompt.media, *(image.shifted(len(prompt.ids)) for image in answer.media))
    )
