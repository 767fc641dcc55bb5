"""How images are read and trained on."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Images(Section):
    """How images are read and trained on. Rows with images need none of these keys."""

    resolution: int | None = limits(None, ge=32, le=8192)
    """The side, in pixels, of the largest square that the model is shown. Defaults to its processor's."""
    train: Literal["none", "projector", "tower"] = "none"
    """What is trained besides the language model. `tower` includes the projector."""
    fetch_from: tuple[str, ...] = ()
    """The hosts that an image's URL may be fetched from, such as `cdn.example.com` or `*.example.com`."""
