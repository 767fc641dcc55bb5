"""A vision-language model's tower and projector, which turn one image into its features."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple

import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from lm_assets.data.images.processor import ImageProcessor
from lm_assets.models.batching.uploading import upload
from lm_assets.models.families.layer_names import PROJECTORS, TOWERS, is_within
from lm_assets.models.probing import in_mode

_TOWER = re.compile(rf"model\.({'|'.join(TOWERS)})")
_PROJECTOR = re.compile(rf"model\.({'|'.join(PROJECTORS)}|visual\.(merger|deepstack_merger_list\.\d+))")


class Features(NamedTuple):
    embeddings: torch.Tensor
    """(layers, tokens, width). The first replaces the placeholders' embeddings. Each later one is added to
    the output of a block, from the first block on, which is called DeepStack."""
    grid: torch.Tensor | None
    """The image's size in patches, on the CPU, for a model that gives a token its row and column."""

    @classmethod
    def of(cls, output: Any, grid: torch.Tensor | None) -> "Features":
        """From the output of transformers' `get_image_features`."""
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = [torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]) for layer in layers]
        return cls(torch.stack(rows), grid)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Features":
        tensors = safetensors.torch.load(content)
        return cls(tensors["embeddings"], tensors.get("grid"))

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.cpu() for name, tensor in self._asdict().items() if tensor is not None}
        return safetensors.torch.save(tensors)


class Tower:
    """Each image is encoded alone, so that its features do not depend on what it is batched with."""

    def __init__(self, model: Any, processor: ImageProcessor, dtype: torch.dtype) -> None:
        """`dtype` is the features' number format. The model may get an adapter later."""
        self.processor, self.dtype, self._model = processor, dtype, model
        self._pixel_dtype, self._takes = model.dtype, signature(model.model.get_image_features).parameters
        names = [name for name, _ in model.named_modules()]
        self.projectors = list(filter(_PROJECTOR.fullmatch, names))
        (self.name,) = filter(_TOWER.fullmatch, names)

    def modules(self) -> list[nn.Module]:
        """The tower and the projectors. Qwen's projectors lie within its tower."""
        return [self._model.get_submodule(name) for name in (self.name, *self.projectors)]

    def linear_layers(self) -> dict[str, Any]:
        """Those of the tower, without the projectors'."""
        layers = self.modules()[0].named_modules(prefix=self.name)
        return {
            name: m for name, m in layers if isinstance(m, nn.Linear) and not is_within(name, self.projectors)
        }

    def unfreeze(self, part: str) -> None:
        """For a value of `images.train`."""
        for module in self.modules()[part != "tower" :] if part != "none" else ():
            module.requires_grad_(True)

    @property
    def is_trained(self) -> bool:
        return any(self._trained_weights())

    def encode(self, image: Image.Image) -> Features:
        device = next(self.modules()[0].parameters()).device
        pixels = {name: value for name, value in self.processor.pixels(image).items() if name in self._takes}
        inputs = {
            name: upload(value, device, self._pixel_dtype if value.is_floating_point() else None)
            for name, value in pixels.items()
        }

        def run() -> torch.Tensor:
            output = self._model.model.get_image_features(**inputs, return_dict=True)
            return Features.of(output, None).embeddings.to(self.dtype)

        if not (trained := list(self._trained_weights())):
            with torch.no_grad(), in_mode(self._model, training=False):
                embeddings = run()
        elif torch.is_grad_enabled() and not all(is_within(name, self.projectors) for name in trained):
            embeddings = checkpoint(run, use_reentrant=False)  # Only one image's activations are ever held.
        else:
            embeddings = run()
        return Features(embeddings, pixels.get("image_grid_thw"))

    @contextmanager
    def first_block_only(self) -> Iterator[None]:
        """Each later block repeats the first one's output, so features keep their form and cost little."""
        blocks = [m for m in self.modules()[0].modules() if isinstance(m, GradientCheckpointingLayer)]
        outputs: list[Any] = []
        hooks = [block.register_forward_hook(lambda *call: outputs.append(call[-1])) for block in blocks[:1]]
        for block in blocks[1:]:
            block.forward = lambda *_, **__: outputs[-1]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for block in blocks[1:]:
                del block.forward

    def _trained_weights(self) -> Iterator[str]:
        for prefix, module in zip((self.name, *self.projectors), self.modules(), strict=True):
            yield from (name for name, weight in module.named_parameters(prefix) if weight.requires_grad)
