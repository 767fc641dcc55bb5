"""Draws the validation split from hashes, so that it needs no seed and follows no order."""

import numpy as np
from numpy.typing import NDArray

from lm_assets.errors import UserError

AUTO_SHARE, AUTO_ROWS = 0.05, 200

Hashes = NDArray[np.uint64]
Chosen = NDArray[np.bool_]


def by_row(hashes: Hashes, training: Chosen, validation: object) -> Chosen:
    if validation == "auto":
        return by_prompt(hashes, training, None, validation)
    if not (validation and isinstance(validation, int | float) and training.any()):
        return np.zeros_like(training)
    if isinstance(validation, float):
        return hashes <= _highest(validation)
    _check_count(validation, int(training.sum()))
    return hashes <= np.partition(hashes[training], validation - 1)[validation - 1]


def by_prompt(prompts: Hashes, offered: Chosen, contents: Hashes | None, validation: object) -> Chosen:
    """Chooses the held-out rows so that those with the same prompt stay together.

    Rows are counted before any is removed, since removal depends on answers and on the tokenizer.
    With `contents`, rows that repeat each other count as one.
    """
    if not validation or isinstance(validation, tuple) or not offered.any():
        return np.zeros_like(offered)
    if isinstance(validation, float):
        return prompts <= _highest(validation)
    counted = prompts[offered]
    if contents is not None:
        counted = counted[np.unique(contents[offered], return_index=True)[1]]
    if isinstance(validation, int):
        _check_count(remaining := validation, len(counted))
    else:
        remaining, counted = min(AUTO_ROWS, len(counted) // 2), counted[counted <= _highest(AUTO_SHARE)]
    groups, sizes = np.unique(counted, return_counts=True)
    chosen = []
    for at in np.flatnonzero(sizes <= remaining):
        if sizes[at] <= remaining:
            chosen.append(at)
            if not (remaining := remaining - sizes[at]):
                break
    if not chosen and isinstance(validation, int):  # Each prompt has more rows than that.
        if len(groups) == 1:
            raise UserError(
                "data.validation: all rows have one prompt, so none can be held out apart from the rest; "
                "set `data.split_by: row`."
            )
        chosen = [sizes.argmin()]
    return np.isin(prompts, groups[chosen])


def _highest(share: float) -> np.uint64:
    return np.uint64(int(share * 2**64))


def _check_count(wanted: int, rows: int) -> None:
    if wanted >= rows:
        raise UserError(f"data.validation: holds out {wanted:,} rows, but there are only {rows:,}; lower it.")
