"""The model's own processor, which says what an image becomes: text with placeholders, and pixels."""

import json
import sys
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lm_assets.data.images.families import FAMILIES, VisionFamily
from lm_assets.data.images.media import Media
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import ImageInfo
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK

_CONFIG, _PROCESSOR, _IMAGE_PROCESSOR = "config.json", "processor_config.json", "preprocessor_config.json"
# The placeholders depend only on an image's size, so they are found with the least work on a blank one.
_SIZE_ONLY = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


@dataclass(frozen=True)
class ImageSetup:
    """A processor as a recipe sets it up. It is plain data, so a job can carry it."""

    key: str
    """Identifies it."""
    files: dict[str, Any]
    """The model's config and its processor's, by their files' names."""

    @classmethod
    def read(cls, key: str, folder: Path, base: Path | None = None) -> "ImageSetup":
        """An adapter's folder has no config, which is then that of `base`."""
        try:
            paths = [(base or folder) / _CONFIG, *folder.glob("*processor_config.json")]
            setup = cls(key, {path.name: json.loads(path.read_bytes()) for path in paths})
        except ValueError as error:
            raise UserError(
                f"model: one of its processor's files is not valid JSON ({error}); mend it."
            ) from None
        if _IMAGE_PROCESSOR not in setup.files and "image_processor" not in setup.files.get(_PROCESSOR, {}):
            raise UserError(f"model: has no {_IMAGE_PROCESSOR} to prepare images by; copy it from its base.")
        return setup

    @property
    def family(self) -> VisionFamily:
        return FAMILIES[self.files[_CONFIG]["model_type"]]

    def resized(self, side: int | None) -> "ImageSetup":
        if not (side and (resize := self.family.resize)):
            return self
        files = deepcopy(self.files)
        for holder, name in ((files, _IMAGE_PROCESSOR), (files.get(_PROCESSOR, {}), "image_processor")):
            if name in holder:
                holder[name] = resize(holder[name], side)
        return replace(self, files=files)

    def save(self, folder: Path) -> None:
        """Writes the processor's files, from which transformers prepares images as training did."""
        for name in self.files.keys() - {_CONFIG}:
            (folder / name).write_text(json.dumps(self.files[name], indent=2))


class ImageProcessor:
    """It can be pickled. Using it imports torch."""

    def __init__(self, setup: ImageSetup, tokenizer: Any) -> None:
        self.setup, self._tokenizer = setup, deepcopy(tokenizer)  # Some processors add tokens to it.

    def __getstate__(self) -> dict[str, Any]:
        return {"setup": self.setup, "_tokenizer": self._tokenizer}

    @cached_property
    def transformers(self) -> Any:
        """It runs on Pillow everywhere, and has no part for video or sound, which would need torchvision."""
        with IMPORT_LOCK:
            from transformers import AutoImageProcessor

            published = _processor_class(*self.setup.family.processor.split(":"))
        partless = type(
            published.__name__, (published,), {"check_argument_for_proper_class": lambda *_: None}
        )
        settings = self.setup.files.get(_PROCESSOR, {})
        try:
            with TemporaryDirectory() as folder, IMPORT_LOCK:
                for name, content in self.setup.files.items():
                    Path(folder, name).write_text(json.dumps(content))
                images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            parts = dict.fromkeys(published.get_attributes())
            parts |= {"image_processor": images, "tokenizer": self._tokenizer}
            return partless.from_dict(settings | parts)  # type: ignore[attr-defined]
        except Exception as error:
            raise UserError(f"model: its processor cannot be loaded ({first_line(error)}).") from None

    @cached_property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return self.transformers.image_token

    @cached_property
    def placeholder_id(self) -> int:
        """The token whose embeddings an image's features replace."""
        return self.transformers.image_token_ids[0]

    @cached_property
    def placeholder(self) -> str:
        return self._tokenizer.convert_ids_to_tokens(self.placeholder_id)

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        """The tower's inputs for one image."""
        return dict(self._process(image)[0])

    def expansion(self, image: ImageInfo) -> str:
        """The text that takes the place of the image's marker. Raises `BadRow`."""
        return self._expansions(image["width"], image["height"])

    def locate(self, ids: NDArray, images: Sequence[ImageInfo]) -> tuple[Media, ...]:
        """Where these images lie in ids that have their placeholders, and no others."""
        counts = [self.expansion(image).count(self.placeholder) for image in images]
        places = np.split(np.flatnonzero(ids == self.placeholder_id), np.cumsum(counts, dtype=int))[:-1]
        return tuple(
            Media(image["sha256"], self.setup.key, int(own[0]), int(own[-1]) + 1, len(own))
            for image, own in zip(images, places, strict=True)
        )

    @cached_property
    def _expansions(self) -> Any:
        @lru_cache(maxsize=4096)
        def expansion(width: int, height: int) -> str:
            try:
                return sys.intern(self._process(Image.new("RGB", (width, height)), **_SIZE_ONLY)[1][0])
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise BadRow(
                    f"the model's processor refuses its image of {width} by {height} pixels "
                    f"({first_line(error)})",
                    "crop or pad the image",
                ) from None

        return expansion

    @cached_property
    def _options(self) -> dict[str, Any]:
        return self.transformers._merge_kwargs(return_tensors="pt")["images_kwargs"]

    def _process(self, image: Image.Image, **options: Any) -> tuple[Any, list[str]]:
        return self.transformers._process_images([[image]], **self._options | options)


def _processor_class(model: str, name: str) -> Any:
    package = f"transformers.models.{model}"
    try:
        return getattr(import_module(f"{package}.processing_{model}"), name)
    except ModuleNotFoundError:
        # Pixtral's imports one function from a module that needs torchvision. The Pillow module has it too.
        sys.modules[f"{package}.image_processing_{model}"] = import_module(
            f"{package}.image_processing_pil_{model}"
        )
        try:
            return getattr(import_module(f"{package}.processing_{model}"), name)
        finally:
            del sys.modules[f"{package}.image_processing_{model}"]
