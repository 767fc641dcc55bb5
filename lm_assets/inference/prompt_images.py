"""Gives the passes over a prompt its images: their features, their positions and their attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lm_assets.data.dataset.index import Segment
from lm_assets.inference.sampling import Request
from lm_assets.models.batching.uploading import upload
from lm_assets.models.network import Network


class PromptImages:
    """Making it encodes the images that have no features yet."""

    def __init__(self, request: Request, network: Network) -> None:
        vision, media, self.length = request.vision or network.vision, request.media, len(request.prompt)
        assert vision
        segment = Segment(np.array(request.prompt), np.zeros(self.length, bool), media=media)
        features = {image: vision.features(image) for image in dict.fromkeys(m.image for m in media)}
        self.vision = vision
        self.places = np.concatenate([vision.places(image, segment, features) for image in media])
        self.features = torch.cat([features[image.image].embeddings for image in media], 1)
        """(layers, places, width)"""
        positions = vision.positions(segment, features)
        self.positions = None if positions is None else positions.numpy()
        self.shift = 0 if self.positions is None else int(self.positions.max()) + 1 - self.length
        """What M-RoPE adds to the position of each token that follows the prompt."""
        self.blocks = [(image.start, image.end) for image in media if vision.bidirectional]
        """The ranges whose tokens all attend to each other."""

    def end_of_pass(self, wanted: int) -> int:
        """The first place from `wanted` on at which a pass may end."""
        return next((end for start, end in self.blocks if start < wanted < end), wanted)


class PromptPart(NamedTuple):
    """A prompt's tokens from `first` up to `last`, which lie from `offset` on in a pass's flattened ids."""

    images: PromptImages
    first: int
    last: int
    offset: int

    @property
    def held(self) -> slice:
        """Which of the prompt's placeholders it has."""
        return slice(*self.images.places.searchsorted([self.first, self.last]).tolist())

    @property
    def places(self) -> NDArray:
        return self.images.places[self.held] - self.first + self.offset


def pass_inputs(ids: torch.Tensor, positions: NDArray, parts: Sequence[PromptPart]) -> dict[str, Any]:
    """What images change in the language model's arguments. `positions` count as if all were text."""
    vision, places = parts[0].images.vision, np.concatenate([part.places for part in parts])
    inputs = vision.embedded(ids, places, [part.images.features[:, part.held] for part in parts])
    axes = np.tile(positions.ravel(), (3, 1))
    for images, first, last, offset in parts:
        if images.positions is None:
            return inputs
        axes[:, offset : offset + last - first] = images.positions[:, first:last]
    return inputs | {"position_ids": upload(axes, ids.device).view(3, *ids.shape)}


@contextmanager
def in_padded_passes(
    rows: Sequence[PromptImages | None], ids: torch.Tensor, padding: Sequence[int]
) -> Iterator[None]:
    """Adds the images to a pass over `ids`, whose rows are padded on the left, and to those that follow."""
    width, seen = ids.shape[1], 0
    parts = [PromptPart(row, 0, row.length, at * width + padding[at]) for at, row in enumerate(rows) if row]
    shifts = np.array([[row.shift if row else 0] for row in rows])

    def amend(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal seen
        first, seen = seen, seen + given["inputs_embeds"].shape[1]
        counts = np.arange(first, seen) - np.array(padding)[:, None]
        if first:
            return args, given | {"position_ids": upload(counts + shifts, ids.device)}
        inputs = pass_inputs(ids, counts + shifts, parts)
        if vision.bidirectional:
            places, filled = np.concatenate([part.places for part in parts]), upload(counts >= 0, ids.device)
            masked = inputs["inputs_embeds"], filled, places, given.get("cache")
            inputs["attention_mask"] = vision.masks(*masked)
        return args, given | inputs

    if not parts:
        yield
        return
    vision = parts[0].images.vision
    with vision.decoder.register_forward_pre_hook(amend, with_kwargs=True):
        yield
