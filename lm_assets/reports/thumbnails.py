"""Small copies of the pictures that the store keeps. They show users' data, so no result holds them."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from lm_assets.assets.data.packed_shards import shard_corpus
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


def stored_pictures(store: Store, model: Result, evaluations: Iterable[Result]) -> Mapping[str, bytes]:
    """Those that were trained on or asked about, by their SHA-256, as far as the store has them."""
    holders = [_corpus(store, shard) for shard in _shards(store, model.manifest)]
    for evaluation in evaluations:
        for parts in evaluation.manifest["inputs"]["predictions"].values():
            holders += [store.find("questions", questions) for questions in parts[2:3]]
    return Packs(dict.fromkeys(result.path for result in holders if result and result.metrics.get("images")))


def sample_pictures(store: Store, result: Result) -> list[bytes]:
    """The pictures of a result's `sample`. Nothing is fetched from a shared store for their sake."""
    first = next((shard for shard in _shards(store, result.manifest) if shard["metrics"]["tokens"]), None)
    if not (first and (corpus := _corpus(store, first)) and corpus.location.exists()):
        return []
    if not ((shard := store.find("packed_shards", first["fingerprint"])) and shard.location.exists()):
        return []
    pictures, (*_, media) = Packs([corpus.path]), Shard(shard.path).sequences_with_media(0)[0]
    return [pictures[image.image] for image in media[:IN_A_ROW]]


def _shards(store: Store, manifest: Manifest) -> Iterator[Manifest]:
    """The manifests of the shards of a model or a training set. A shard gives its own."""
    if manifest["asset"] == "packed_shards":
        return iter([manifest])
    if manifest["asset"] != "training_set":
        manifest = store.manifest("training_set", manifest["inputs"]["training_set"]) or {"inputs": {}}
    listed = manifest["inputs"].get("packed_shards", ())
    return filter(None, (store.manifest("packed_shards", shard) for shard, *_ in listed))


def _corpus(store: Store, shard: Manifest) -> Result | None:
    """The result that holds a shard's pictures, if it has any."""
    return shard_corpus(store, shard) if shard["metrics"].get("images") else None
