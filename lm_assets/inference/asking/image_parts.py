"""A message's images as OpenAI's `image_url` parts, which hold their bytes."""

import base64
import io
from collections.abc import Mapping

from PIL import ExifTags, Image

from lm_assets.data.images.decoding import decode_image
from lm_assets.data.records.record import Message, content_parts


def with_image_parts(message: Message, pictures: Mapping[str, bytes]) -> Message:
    if "images" not in message:
        return message
    urls = (_data_url(pictures[image["sha256"]]) for image in message["images"])
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return message | {"content": content_parts(message["content"], parts)}


def _data_url(content: bytes) -> str:
    """A picture that a server might show otherwise than we do, or not read, is sent as we show it."""
    with Image.open(io.BytesIO(content)) as image:
        kind, is_upright = image.format, image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    if not (kind in ("JPEG", "PNG") and is_upright and is_plain):
        kind = "JPEG" if kind in ("JPEG", "MPO") else "PNG"
        decode_image(content).save(saved := io.BytesIO(), kind, quality=95, exif=b"", icc_profile=None)
        content = saved.getvalue()
    return f"data:image/{str(kind).lower()};base64,{base64.b64encode(content).decode()}"
