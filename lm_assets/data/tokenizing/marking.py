"""Splits an example's text into the stretches that are trained on and those that are not."""

from collections.abc import Callable
from itertools import groupby

from numpy.typing import NDArray


def marked(ids: NDArray, mask: NDArray, decode: Callable[[list[int]], str]) -> list[tuple[str, bool]]:
    stretches, end, shown = [], 0, ""
    for trained, run in groupby(mask.tolist()):
        end += len(list(run))
        # Decoding from the start keeps the spaces that some tokenizers drop at the start of a text.
        text = decode(ids[:end].tolist())
        stretches.append((text[len(shown) :], bool(trained)))
        shown = text
    return stretches
