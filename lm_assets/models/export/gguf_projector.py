"""Gives llama.cpp the image settings of training, and says where it will still prepare images otherwise."""

import json
from pathlib import Path
from typing import Any

from lm_assets.data.images.processor import ImageSetup
from lm_assets.models.families.file_patterns import PROCESSOR, matching

_TILED = ("idefics3", "smolvlm")


def stage_processor(setup: ImageSetup, folder: Path) -> None:
    """Replaces a folder's processor files with the one that the converter is to read."""
    for path in matching(folder, PROCESSOR).values():
        path.unlink()
    settings = _image_settings(setup)
    # llama.cpp would show a single tile twice, the second time as the overview. With no size it cuts none.
    size = {"size": {"longest_edge": 0}} if _is_one_tile(setup) else {}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | size))


def image_differences(setup: ImageSetup) -> list[str]:
    if _model_type(setup) in _TILED:
        added = "a space and an empty line" if _is_one_tile(setup) else "a space"
        return [f"llama.cpp writes {added} before an image that opens a message, where training had none."]
    if not (tokens := _token_range(setup)):
        return []
    options = "--image-min-tokens {} --image-max-tokens {}".format(*tokens)
    return [f"llama.cpp and Ollama have their own limits for an image's size. Give llama.cpp `{options}`."]


def _model_type(setup: ImageSetup) -> str:
    return setup.files["config.json"]["model_type"]


def _image_settings(setup: ImageSetup) -> dict[str, Any]:
    nested = setup.files.get("processor_config.json", {}).get("image_processor", {})
    return setup.files.get("preprocessor_config.json", {}) | nested


def _is_one_tile(setup: ImageSetup) -> bool:
    if _model_type(setup) not in _TILED:
        return False
    settings, tile = _image_settings(setup), setup.files["config.json"]["vision_config"].get("image_size", 0)
    fits = settings.get("size", {}).get("longest_edge", tile) <= tile
    return fits or not settings.get("do_image_splitting", True)


def _token_range(setup: ImageSetup) -> tuple[int, int] | None:
    """The fewest and the most tokens that the processor gives an image. None if all images get the same."""
    kind, settings, config = _model_type(setup), _image_settings(setup), setup.files["config.json"]
    size, tower = settings.get("size") or {}, config["vision_config"]
    if kind == "gemma4":  # It also enlarges an image, to just below its budget.
        budget = settings.get("max_soft_tokens", 280)
        return budget * 9 // 10, budget
    side = tower.get("patch_size", 14) * (
        tower.get("spatial_merge_size") or config.get("spatial_merge_size", 2)
    )
    if kind == "mistral3" and "longest_edge" in size:
        return 1, (-(size["longest_edge"] // -side)) ** 2
    least = settings.get("min_pixels") or size.get("shortest_edge") or 0
    most = settings.get("max_pixels") or size.get("longest_edge")
    return (max(least // side**2, 1), max(most // side**2, 1)) if kind.startswith("qwen") and most else None
