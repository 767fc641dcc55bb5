"""Checks that our way of giving the language model an image agrees with the model's own forward pass."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from lm_assets.data.dataset.index import Segment
from lm_assets.data.images.processor import ImageProcessor
from lm_assets.data.records.record import ImageInfo
from lm_assets.errors import UserError, first_line
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.families.configs import UnusableModel
from lm_assets.models.network import Network
from lm_assets.models.vision.inputs import Vision
from lm_assets.models.vision.tower import Features

_RESOLUTION = 128
_IMAGE: ImageInfo = {"sha256": "probe", "width": 128, "height": 64}
_QUESTION = " What does this picture show, in a word?"


@torch.no_grad()
def check_vision(network: Network, vision: Vision, tokenizer: Any) -> None:
    """Raises unless the text after an image gets the model's own logits, in the network's layout."""
    small = ImageProcessor(vision.tower.processor.setup.resized(_RESOLUTION), tokenizer)
    try:
        error = _error(network, vision, small)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as failure:
        raise UnusableModel(f"does not run on an image ({first_line(failure)}); name another.") from None
    if error > network.probe_tolerance:
        raise UnusableModel(
            f"cannot be trained on images, since our logits after one are {error:.2g} away from its own; "
            "name another."
        )


def _error(network: Network, vision: Vision, processor: ImageProcessor) -> float:
    pixels = np.random.RandomState(0).randint(0, 256, (_IMAGE["height"], _IMAGE["width"], 3), np.uint8)
    text = f"Look: {processor.marker}{_QUESTION}"
    given = processor.transformers(images=[[Image.fromarray(pixels)]], text=[text], return_tensors="pt")
    ids, grid = given["input_ids"][0].numpy(), given.get("image_grid_thw")
    with network.unpacked() as model:
        own = model(**{name: _for(model, value) for name, value in given.items()}, use_cache=False)
    if hasattr(model.model, "rope_deltas"):  # Qwen would add these to the positions that it next generates.
        model.model.rope_deltas = None
    segment = Segment(ids, np.ones(len(ids), bool), media=processor.locate(ids, [_IMAGE]))
    stored = {_IMAGE["sha256"]: Features.of(own.image_outputs, grid).to_bytes()}
    before, network.vision = network.vision, replace(vision, stored=stored)
    try:
        batch = lay_out([network.probes[0], segment], network.packed, network.device)
        hidden, head = network.decode(batch)
    finally:
        network.vision = before
    after = len(ids) - segment.media[0].end
    ours, theirs = head(hidden[batch.real[-after:]]).float(), own.logits[0, -after:].float()
    # The median, since rounding may send a token to another expert.
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median())


def _for(model: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
