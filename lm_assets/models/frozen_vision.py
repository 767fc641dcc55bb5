"""Lets a model that only answers or scores take images."""

from collections.abc import Mapping
from typing import Any

from lm_assets.data.images.processor import ImageProcessor
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.network import Network
from lm_assets.models.vision.inputs import Vision
from lm_assets.models.vision.recent import RecentFeatures
from lm_assets.models.vision.tower import Tower
from lm_assets.models.vision_probe import check_vision


def frozen_vision(
    network: Network,
    processor: ImageProcessor,
    tokenizer: Any,
    pictures: Mapping[str, bytes],
    stored: Mapping[str, bytes],
) -> Vision:
    """Freezes the model, which must have its tower, and checks it against its own forward pass."""
    model = network.model.requires_grad_(False)
    tower = Tower(model, processor, torch_dtype(network.precision))
    check_vision(network, vision := Vision(model, tower, pictures, stored, RecentFeatures()), tokenizer)
    return vision
