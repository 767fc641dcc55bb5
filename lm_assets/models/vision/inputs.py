"""Gives the language model a batch's images, as the model's own forward pass would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lm_assets.data.dataset.index import Segment
from lm_assets.data.images.decoding import decode_image
from lm_assets.data.images.media import Media
from lm_assets.errors import UserError
from lm_assets.models.batching.batches import MicroBatch
from lm_assets.models.batching.uploading import upload
from lm_assets.models.families.structure import decoder_of
from lm_assets.models.kernels.attention import ImageBlocks
from lm_assets.models.vision.tower import Features, Tower


@dataclass
class Vision:
    model: Any
    """The transformers model, with its tower, and without peft's wrapper around it."""
    tower: Tower
    pictures: Mapping[str, bytes]
    """Each image's bytes, by their SHA-256."""
    stored: Mapping[str, bytes] = field(default_factory=dict)
    """The features that the frozen tower gives, by the same hash. An image that has none is encoded."""

    def __post_init__(self) -> None:
        self._decoder, self._text = decoder_of(self.model), self.model.config.get_text_config()

    def features(self, image: str) -> Features:
        if image in self.stored and not self.tower.is_trained:
            return Features.from_bytes(self.stored[image])
        return self.tower.encode(decode_image(self.pictures[image]))

    @property
    def bidirectional(self) -> str | None:
        """The layers in which an image's tokens attend to all of that image: `all`, `sliding` or none."""
        layers = self.tower.processor.setup.family.bidirectional
        is_off = layers == "sliding" and self._text.use_bidirectional_attention != "vision"
        return None if is_off else layers

    def positions(self, segment: Segment, features: Mapping[str, Features]) -> torch.Tensor | None:
        """A sequence's (time, row, column) positions for M-RoPE. None for a model that just counts tokens.

        A token that is generated after the sequence has the largest of them plus one, on all three axes.
        """
        if not (segment.media and hasattr(self.model.model, "get_rope_index")):
            return None
        grids: list[Any] = [features[image.image].grid for image in segment.media]
        ids, is_image = torch.tensor(segment.ids[None]), torch.tensor(~segment.is_text[None]).long()
        return self.model.model.get_rope_index(ids, is_image, image_grid_thw=torch.cat(grids))[0][:, 0]

    def decoder_inputs(self, batch: MicroBatch) -> dict[str, Any]:
        """The language model's arguments, with embeddings in place of `input_ids`. Call it under autocast."""
        inputs, placed = dict(batch.inputs), _distinct(batch)
        ids = inputs.pop("input_ids")
        features = {image: self.features(image) for image in dict.fromkeys(m.image for m, *_ in placed)}
        places = upload(np.concatenate([self._places(*image, features) for image in placed]), ids.device)
        layers = torch.cat([_on(ids.device, features[image.image].embeddings) for image, *_ in placed], 1)
        is_image = torch.zeros(ids.numel(), dtype=torch.bool, device=ids.device).index_fill_(0, places, True)
        is_image = is_image.view(ids.shape)
        ids = ids.masked_fill(is_image, getattr(self._text, "pad_token_id", None) or 0)
        words = self._decoder.get_input_embeddings()(ids)
        embeddings = words.flatten(0, 1).index_copy(0, places, layers[0].to(words.dtype)).view_as(words)
        inputs["inputs_embeds"] = embeddings
        if len(layers) > 1:
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(layers[1:])}
        if getattr(self._text, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = self._decoder.get_per_layer_inputs(ids, None)
        if hasattr(self.model.model, "get_rope_index"):
            inputs["position_ids"] = self._all_positions(batch, features)
        if self.bidirectional and "boundaries" in inputs:
            paths = [upload(path[: image.end], ids.device) for image, _, path in placed]
            lengths = [image.end - image.start for image, *_ in placed]
            inputs["boundaries"].images = ImageBlocks(paths, lengths, self.bidirectional == "sliding")
        elif self.bidirectional:
            given = self.model.config, embeddings, inputs["attention_mask"], None, None, is_image.long()
            inputs["attention_mask"] = self.model.create_masks_for_generate(*given)
        return inputs

    def _places(
        self, image: Media, segment: Segment, path: NDArray, features: Mapping[str, Features]
    ) -> NDArray:
        """Where an image's placeholders lie in the flattened batch."""
        span = slice(image.start, image.end)
        if (given := features[image.image].embeddings.shape[1]) != image.tokens:
            raise UserError(
                f"model: its processor gives an image {image.tokens:,} placeholders, and its tower gives "
                f"{given:,} features; use the processor's files that the model was published with."
            )
        return path[span][segment.ids[span] == self.tower.processor.placeholder_id]

    def _all_positions(self, batch: MicroBatch, features: Mapping[str, Features]) -> torch.Tensor:
        ids = batch.inputs["input_ids"]
        counted = batch.inputs.get(
            "position_ids", torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        )
        positions = counted.reshape(1, -1).repeat(3, 1)
        for segment, path in batch.with_media:
            own: Any = self.positions(segment, features)
            positions.index_copy_(1, upload(path, ids.device), upload(own, ids.device))
        return positions.view(3, *ids.shape)


def _distinct(batch: MicroBatch) -> list[tuple[Media, Segment, NDArray]]:
    """The batch's images in the order that they lie in. One that a prefix tree shares is listed once."""
    by_place = {
        int(path[image.start]): (image, segment, path)
        for segment, path in batch.with_media
        for image in segment.media
    }
    return [by_place[place] for place in sorted(by_place)]


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    needs_upload = tensor.is_cpu and device.type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if needs_upload else tensor.to(device)
