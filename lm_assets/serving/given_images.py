"""A question from the command line, with the images that `--image` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lm_assets.data.images.reading import ImageReader, LocalFolder
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import IMAGE_MARK, ImageInfo, Message
from lm_assets.errors import UserError


class GivenImages(NamedTuple):
    images: Sequence[ImageInfo]
    pictures: dict[str, bytes]
    """Their bytes, by their hashes."""

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "GivenImages":
        pictures, reader = dict[str, bytes](), ImageReader(LocalFolder(Path()))
        if missing := [path for path in paths if not path.is_file()]:
            raise UserError(f"--image: there is no file {missing[0]}; name a picture on this machine.")
        try:
            return cls([reader.load(str(path), pictures.__setitem__) for path in paths], pictures)
        except BadRow as fault:
            raise UserError(f"--image: {str(fault).removeprefix('its image ')}.") from None

    def question(self, text: str) -> Message:
        """The user's message, which opens with the images."""
        message = {"role": "user", "content": IMAGE_MARK * len(self.images) + text}
        return {**message, "images": list(self.images)} if self.images else message


NO_IMAGES = GivenImages((), {})
