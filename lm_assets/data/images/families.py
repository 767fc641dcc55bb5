"""The model families that can be trained on images, and the few facts that differ between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Settings = dict[str, Any]
"""An image processor's."""


@dataclass(frozen=True)
class VisionFamily:
    processor: str
    """Its processor's class, as MODEL:CLASS in transformers."""
    resize: Callable[[Settings, int], Settings] | None = None
    """Gives the settings for `images.resolution`. None where the tower takes only one size."""
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens also attend to its later tokens."""


def _longest_edge(settings: Settings, side: int) -> Settings:
    return settings | {"size": {"longest_edge": side}}


def _area(settings: Settings, side: int) -> Settings:
    """Qwen's two edges are counts of pixels, and have had other names."""
    size = settings.get("size") or {}
    least = settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 56 * 56
    rest = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
    return rest | {"size": {"shortest_edge": min(least, side**2), "longest_edge": side**2}}


def _token_budget(settings: Settings, side: int) -> Settings:
    token_side = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
    fitting = [budget for budget in (140, 280, 560, 1120) if budget * token_side**2 <= side**2]
    return settings | {"max_soft_tokens": max(fitting, default=70)}


# SmolVLM's own processor writes the same tokens for an image, but needs num2words for videos.
_IDEFICS = VisionFamily("idefics3:Idefics3Processor", _longest_edge)
_QWEN_3 = VisionFamily("qwen3_vl:Qwen3VLProcessor", _area)
FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS),
    "qwen2_5_vl": VisionFamily("qwen2_5_vl:Qwen2_5_VLProcessor", _area),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN_3),
    "gemma3": VisionFamily("gemma3:Gemma3Processor", bidirectional="all"),
    "gemma4": VisionFamily("gemma4:Gemma4Processor", _token_budget, bidirectional="sliding"),
    "mistral3": VisionFamily("pixtral:PixtralProcessor", _longest_edge),
    "llava": VisionFamily("llava:LlavaProcessor"),
}


def why_blind(config: dict[str, Any]) -> str | None:
    """Why a model cannot be trained on images, or None if it can."""
    kind = config.get("model_type")
    if not config.get("vision_config"):
        return f"a `{kind}` has no vision tower"
    return None if kind in FAMILIES else f"a `{kind}` is trained on text only, unlike {', '.join(FAMILIES)}"
