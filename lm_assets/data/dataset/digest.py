"""Identifies a training set by what a model would see of it, however that came to be."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_assets.store.hashing import hash_value


def training_digest(
    index: Path, token_hashes: NDArray[np.uint64], chat: NDArray[np.bool_], max_length: int, attention: str
) -> str:
    """Hashes each split's tokens and masks, in order, and where they are cut.

    Models' fingerprints depend on this, so it must never change for the same examples.
    """
    parts: list[object] = []
    for split in ("train", "validation"):
        pieces, stream = (np.load(index / f"{split}_{name}.npy") for name in ("pieces", "stream"))
        arrays = token_hashes[pieces[:, 0]], chat[pieces[:, 0]], pieces[:, 1:], token_hashes[stream]
        parts += [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        # Pieces record their ends, so `max_length` matters only where a stream is cut into blocks.
        parts += [max_length, attention] if len(stream) else []
    return hash_value(parts)
