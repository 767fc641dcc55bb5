"""Rules for `images`."""

import re
from collections.abc import Iterator

from lm_assets.recipe.rules import Fault
from lm_assets.recipe.schema import Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    if recipe.trains_vision and recipe.model.quantize != "none":
        yield "images.train", "cannot be combined with `model.quantize`, which rounds the tower too; keep one"
    if recipe.trains_vision and recipe.adapter and recipe.adapter.start_from:
        yield "images.train", "is settled by the adapter of `adapter.start_from`; remove the key"
    for host in recipe.images.fetch_from if recipe.images else ():
        if not re.fullmatch(r"[\w.*-]+", host):
            yield "images.fetch_from", f"`{host}` is not a host's name; write it as in `cdn.example.com`"
