"""Gives the language model a batch's images, as the model's own forward pass would."""

from collections.abc import Mapping, Sequence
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
from lm_assets.models.vision.recent import RecentFeatures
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
    recent: RecentFeatures | None = None

    def __post_init__(self) -> None:
        self.decoder, self._text = decoder_of(self.model), self.model.config.get_text_config()

    def features(self, image: str) -> Features:
        if image in self.stored and not self.tower.is_trained:
            return Features.from_bytes(self.stored[image])

        def encode() -> Features:
            return self.tower.encode(decode_image(self.pictures[image]))

        return self.recent.get((self.tower.processor.setup.key, image), encode) if self.recent else encode()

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
        places = np.concatenate([path[self.places(image, of, features)] for image, of, path in placed])
        inputs |= self.embedded(ids, places, [features[image.image].embeddings for image, *_ in placed])
        if hasattr(self.model.model, "get_rope_index"):
            inputs["position_ids"] = self._all_positions(batch, features)
        if self.bidirectional and "boundaries" in inputs:
            paths = [upload(path[: image.end], ids.device) for image, _, path in placed]
            lengths = [image.end - image.start for image, *_ in placed]
            inputs["boundaries"].images = ImageBlocks(paths, lengths, self.bidirectional == "sliding")
        elif self.bidirectional:
            inputs["attention_mask"] = self.masks(inputs["inputs_embeds"], inputs["attention_mask"], places)
        return inputs

    def embedded(
        self, ids: torch.Tensor, places: NDArray, features: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        """The arguments that stand for `input_ids`, with the features at these of its flat places."""
        layers, at = torch.cat([_on(ids.device, part) for part in features], 1), upload(places, ids.device)
        is_image = _marked(ids.shape, at)
        ids = ids.masked_fill(is_image, getattr(self._text, "pad_token_id", None) or 0)
        words = self.decoder.get_input_embeddings()(ids)
        embeddings = words.flatten(0, 1).index_copy(0, at, layers[0].to(words.dtype)).view_as(words)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings}
        if len(layers) > 1:
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(layers[1:])}
        if getattr(self._text, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = self.decoder.get_per_layer_inputs(ids, None)
        return inputs

    def masks(
        self, embeddings: torch.Tensor, filled: torch.Tensor, places: NDArray, cache: Any = None
    ) -> Any:
        """The attention masks of a padded batch, for a model that is `bidirectional`."""
        is_image = _marked(filled.shape, upload(places, filled.device)).long()
        return self.model.create_masks_for_generate(
            self.model.config, embeddings, filled, cache, None, is_image
        )

    def places(self, image: Media, segment: Segment, features: Mapping[str, Features]) -> NDArray:
        """Where an image's placeholders lie in its sequence."""
        if (given := features[image.image].embeddings.shape[1]) != image.tokens:
            raise UserError(
                f"model: its processor gives an image {image.tokens:,} placeholders, and its tower gives "
                f"{given:,} features; use the processor's files that the model was published with."
            )
        is_placeholder = segment.ids[image.start : image.end] == self.tower.processor.placeholder_id
        return image.start + np.flatnonzero(is_placeholder)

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


def _marked(shape: torch.Size, places: torch.Tensor) -> torch.Tensor:
    return places.new_zeros(shape.numel(), dtype=torch.bool).index_fill_(0, places, True).view(shape)


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    needs_upload = tensor.is_cpu and device.type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if needs_upload else tensor.to(device)
