"""Small copies of the pictures that the store keeps. They show users' data, so no result holds them."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from lm_assets.assets.data.packed_shards import shard_origin
from lm_assets.data.images.decoding import decode_image
from lm_assets.data.images.packs import Packs
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.store.result import Result
from lm_assets.store.store import Store

Manifest = dict[str, Any]

SIDE = 192
IN_A_ROW = 8
"""The most that are shown of one row's pictures."""
_COLUMNS, _CAPTION, _GAP = 6, 24, 8


def thumbnail(picture: Image.Image) -> Image.Image:
    """Fits it in a square of `SIDE`. A tiny one is enlarged, and keeps its pixels sharp."""
    scale = SIDE / max(picture.size)
    width, height = (max(round(edge * scale), 1) for edge in picture.size)
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    return picture.resize((width, height), method, reducing_gap=2)


def thumbnail_url(content: bytes, kind: str = "jpeg") -> str:
    """A data URL. It has none of the picture's tags, such as where that was taken."""
    small = thumbnail(decode_image(content))
    small.info.clear()
    small.save(saved := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(saved.getvalue()).decode()}"


def contact_sheet(thumbnails: Sequence[Image.Image]) -> bytes:
    """A PNG of the thumbnails, numbered from 1."""
    columns, width, height = min(len(thumbnails), _COLUMNS), SIDE + _GAP, SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, -(len(thumbnails) // -columns) * height), "#eee")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for at, small in enumerate(thumbnails):
        x, y = _GAP + at % columns * width, at // columns * height
        pen.text((x, y + 4), f"image {at + 1}", "black", font)
        sheet.paste(small, (x, y + _CAPTION))
    sheet.save(saved := io.BytesIO(), "png")
    return saved.getvalue()


def stored_pictures(store: Store, results: Iterable[Result]) -> Mapping[str, bytes]:
    """The pictures that these results were made from, by their SHA-256, as far as the store has them."""
    shards = (shard for result in results for shard in _shards(store, result.manifest))
    corpora = filter(None, (_corpus(store, shard) for shard in shards))
    return Packs(dict.fromkeys(corpus.path for corpus in corpora))


def sample_pictures(store: Store, result: Result) -> list[bytes]:
    """The pictures of a result's `sample`. Nothing is fetched from a shared store for their sake."""
    first = next((shard for shard in _shards(store, result.manifest) if shard["metrics"]["tokens"]), None)
    if not (first and (corpus := _corpus(store, first)) and corpus.location.exists()):
        return []
    if not ((shard := store.find("packed_shards", first["fingerprint"])) and shard.location.exists()):
        return []
    pictures, (*_, media) = Packs([corpus.path]), Shard(shard.path).sequences_with_media(0)[0]
    return [pictures[image.image] for image in media[:IN_A_ROW]]


def _shards(store: Store, manifest: Manifest | None) -> Iterator[Manifest]:
    """The manifests of the shards that a result was made from."""
    if not manifest:
        return
    inputs, sources = manifest["inputs"], list[tuple[str, str]]()
    match manifest["asset"]:
        case "packed_shards":
            yield manifest
        case "training_set":
            sources = [("packed_shards", shard) for shard, *_ in inputs["packed_shards"]]
        case "evaluation":
            sources = [
                ("questions", asked) for parts in inputs["predictions"].values() for asked in parts[2:3]
            ]
        case "questions":
            sources = list(product(("packed_shards", "training_set"), inputs.get("data", ())))
        case _ if "training_set" in inputs:
            sources = [("training_set", inputs["training_set"])]
    for asset, fingerprint in sources:
        yield from _shards(store, store.manifest(asset, fingerprint))


def _corpus(store: Store, shard: Manifest) -> Result | None:
    """The result that holds a shard's pictures, if it has any."""
    origin = shard_origin(store, shard)[0] if shard["metrics"].get("images") else None
    return store.find("raw_corpus", origin["fingerprint"]) if origin else None
