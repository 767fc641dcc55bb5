"""Decodes an image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""

import hashlib
import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from lm_assets.data import limits
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import ImageInfo
from lm_assets.errors import first_line

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"has more than the limit of {limits.IMAGE_PIXELS:,} pixels", "scale it down"
# By EXIF orientation. `exif_transpose` also rewrites the other tags, and fails on some cameras' files.
_UPRIGHT = dict(
    enumerate(
        (
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ),
        start=2,
    )
)


def decode_image(content: bytes) -> Image.Image:
    """Raises `BadRow`, with a cause that reads on from the image's name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise BadRow(*_TOO_LARGE)
            image.load()
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            return _in_rgb(image).transpose(Image.Transpose[turn]) if turn else _in_rgb(image)
    except (BadRow, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadRow(*_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadRow("is not a picture that can be read", "save it as JPEG, PNG or WebP") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise BadRow(f"is broken ({first_line(error)})", "save or download it again") from None


def describe_image(content: bytes) -> ImageInfo:
    """It decodes all of the image, so that a broken one is found before training."""
    width, height = decode_image(content).size
    return {"sha256": hashlib.sha256(content).hexdigest(), "width": width, "height": height}


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
