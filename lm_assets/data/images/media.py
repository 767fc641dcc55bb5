"""Where a sequence's images lie, and the key that tells apart sequences which differ only in them."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Media(NamedTuple):
    """One image of a sequence."""

    image: str
    """The SHA-256 of its bytes."""
    processor: str
    """Identifies the settings by which it is resized."""
    start: int
    end: int
    """Its placeholders lie in this range of the ids. Some families put separators between them."""
    tokens: int
    """The number of placeholders."""

    def shifted(self, offset: int) -> "Media":
        return self._replace(start=self.start + offset, end=self.end + offset)


def keyed_ids(ids: NDArray, media: Sequence[Media]) -> NDArray:
    """The ids, with a negative hash of each image in place of its placeholders.

    All images have the same placeholders, so whatever compares or hashes sequences must use these.
    """
    keyed = ids.astype(np.int64) if media else ids
    for image in media:
        digest = hashlib.sha256(f"{image.image} {image.processor}".encode()).digest()
        keyed[image.start : image.end] = -1 - (int.from_bytes(digest[:8]) >> 1)
    return keyed


def loaded_media(stored: Sequence[Sequence[Any]]) -> tuple[Media, ...]:
    """From a sequence's images as JSON gives them."""
    return tuple(Media(*image) for image in stored)


def media_within(media: Sequence[Media], start: int, end: int) -> tuple[Media, ...]:
    """The images that lie wholly in a range of the ids, counted from its start."""
    return tuple(image.shifted(-start) for image in media if start <= image.start and image.end <= end)
