"""Both peers' settings for images."""

import math
import re

from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion

NAMES_START_AT_FILE = "an image's name starts at the folder of its row's file"
# A conversion reads no model's config, so these go by a model's name. The build checks any other model.
_NOT_TRAINED = re.compile(
    r"glm-?4|internvl|lfm2|llama-?(3\.2|4)|qwen2-vl|omni|gemma-?(3n|4-12b)|paligemma|minicpm|moss-vl|paddleocr"
    r"|voxtral|llava-(next|onevision|v1\.6)"
)
_ONE_SIZE = re.compile(r"gemma-?3|medgemma|llava|pixtral")
_RESIZED_BY_PROCESSOR = "the model's own processor resizes images"


def from_axolotl(out: Conversion) -> None:
    config, size, frozen = out.config, out.config["image_size"], out.config["freeze_mm_modules"]
    if not (config.first("processor_type is_multimodal") or size):
        out.needless("no dataset has images", frozen)
        return
    _check_model(out, config["base_model"])
    out.needless(
        "the classes come from the model's own files", config["processor_type"], config["is_multimodal"]
    )
    if size:
        _resolution(out, max(side.number(0) for side in size.children()), size)
    for ours in ("data.max_length", "data.overlong"):
        out.values.pop(ours, None)
    out.needless("axolotl neither cuts nor drops a row of a multimodal model", out.theirs("data.max_length"))
    if any("path" in source for source in out.values["data.sources"]):
        out.differs(config["datasets"], f"{NAMES_START_AT_FILE}, and not at the folder where axolotl is run")
    targets = config.first("lora_target_linear lora_target_modules")
    if frozen.flag() or config["unfrozen_parameters"]:
        out.needless("the tower and the projector are frozen by default", frozen)
    elif not config["adapter"]:
        _train(out, "tower", frozen)
    elif not re.search("(language|text)_model", str(targets.value)):
        out.differs(targets, "the tower's layers get no adapter, unless you set `images.train: tower`")


def from_llama_factory(out: Conversion) -> None:
    config, pixels = out.config, out.config["image_max_pixels"]
    tower, projector = config["freeze_vision_tower"], config["freeze_multi_modal_projector"]
    if (language := config["freeze_language_model"]).flag():
        out.cannot(language, "the language model is always trained")
    out.needless("it is so by default", *[language] * (not language.flag()))
    if not any("image" in source.get("columns", {}) for source in out.values.get("data.sources", ())):
        out.needless("no dataset has images", pixels, tower, projector, config["media_dir"])
        return
    _check_model(out, config["model_name_or_path"])
    _resolution(out, math.sqrt(max(pixels.number(768 * 768), 0)), pixels)
    if tower.flag(True) and projector.flag(True):
        out.needless("the tower and the projector are frozen by default", tower, projector)
    elif _train(out, "projector" if tower.flag(True) else "tower", tower, projector) and (
        projector.flag(True) or "adapter.type" in out.values
    ):
        out.differs(projector, "with `images.train`, all of the projector's weights are trained")


def _model_name(out: Conversion) -> str:
    return str(out.values.get("model.name")).rstrip("/").rpartition("/")[2].lower()


def _check_model(out: Conversion, name: Key) -> None:
    if _NOT_TRAINED.search(_model_name(out)):
        out.cannot(name, "this model's family is trained on text only; docs/images.md lists those that see")


def _resolution(out: Conversion, side: float, origin: Key) -> None:
    if _ONE_SIZE.search(_model_name(out)):
        out.needless(_RESIZED_BY_PROCESSOR, origin)
    else:
        out.put("images.resolution", round(side), origin)


def _train(out: Conversion, part: str, *origins: Key) -> bool:
    """Returns whether the recipe can train that part."""
    if possible := not {"model.quantize", "adapter.start_from"} & out.values.keys():
        out.put("images.train", part, *origins)
    for key in () if possible else origins:
        out.differs(key, "the tower and the projector stay frozen with 4 bits, or with an earlier adapter")
    return possible
