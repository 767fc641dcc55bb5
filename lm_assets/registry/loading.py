"""A model in this process, as it was trained: its recipe may have changed or gone since."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from lm_assets.assets.data.training_set import first_shard
from lm_assets.data.images.families import why_blind
from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.recorded import RecordedRecipe
from lm_assets.errors import UserError
from lm_assets.models.families.file_patterns import PROCESSOR, matching
from lm_assets.models.hardware.devices import default_device
from lm_assets.models.hardware.precision import resolve_precision, torch_dtype
from lm_assets.models.loading import load_result, offline, read_config
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.recipe.schema import Model
from lm_assets.registry.references import recipe_models
from lm_assets.store.hashing import hash_value
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.runs import required_record
from lm_assets.store.store import Store


def load_trained(
    store: Store, trained: Result, untrained: bool = False, with_towers: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer. With `untrained`, the model that its training started from."""
    with_towers = with_towers or _trained_on_images(store, trained)
    base = _base_of(store, trained)
    settings, shard = trained.manifest["settings"], first_shard(store, trained.manifest)
    trusted = _was_trusted(store, trained, base, shard)
    quantized = {key: stored_setting(settings, f"model.{key}") for key in ("quantize", "quantize_experts")}
    source = Model(**quantized, trust_remote_code=trusted)
    tokenizer = AutoTokenizer.from_pretrained(trained.path, trust_remote_code=trusted)
    added = shard["settings"]["model.add_tokens"] if shard else settings.get("model.add_tokens", [])
    folder = None if untrained else trained.path
    trained_in, device = settings["train.precision"], default_device()

    def load(precision: str) -> Any:
        with offline():
            return load_result(
                base.path, folder, source, tokenizer, added, torch_dtype(precision), device, with_towers
            ).eval()

    model = load(precision := _precision_here(trained_in, device))
    if (trained_in, precision) == ("bf16", "fp16") and _overflows(model, tokenizer):
        del model
        gc.collect()
        model = load("bf16")  # The card only emulates it, which is slow but right.
    return model, tokenizer


def load_tokenizer(store: Store, trained: Result) -> Any:
    trusted = _was_trusted(store, trained, _base_of(store, trained), first_shard(store, trained.manifest))
    return AutoTokenizer.from_pretrained(trained.path, trust_remote_code=trusted)


class ImageSupport(NamedTuple):
    """How a stored model's images are prepared, or else why it cannot be shown any."""

    setup: ImageSetup | None = None
    why_blind: str = ""


def image_support(
    store: Store, trained: Result, is_wanted: Callable[[], bool] = lambda: False, may_download: bool = True
) -> ImageSupport:
    """A model that was trained on text alone sees as its base does, if that `is_wanted`."""
    base = _base_of(store, trained).path
    if reason := why_blind(read_config(base)):
        return ImageSupport(why_blind=reason)
    if not (_trained_on_images(store, trained) or is_wanted()):
        return ImageSupport(why_blind="it was loaded for text alone")
    try:
        if matching(trained.path, PROCESSOR):
            setup = ImageSetup.read("", trained.path, base)
        else:
            setup = _setup_of_base(store, trained, may_download)
        ImageProcessor(setup, load_tokenizer(store, trained)).marker  # noqa: B018  Raises if it is unusable.
    except UserError as error:
        return ImageSupport(why_blind=str(error).removeprefix("model: ").rstrip("."))
    return ImageSupport(replace(setup, key=hash_value(setup.files)))


def _setup_of_base(store: Store, trained: Result, may_download: bool) -> ImageSetup:
    record = required_record(store, trained.fingerprint)
    recipe = RecordedRecipe(store, record["recipe"], record)
    if not (files := recipe.processor):
        raise UserError("its base has no processor")
    if not (may_download or files.recorded or files.pin):
        raise UserError("its processor is not stored here; `lm-assets chat --image` downloads it")
    return recipe.image_setup


def _trained_on_images(store: Store, trained: Result) -> bool:
    index = store.manifest("training_set", trained.manifest["inputs"]["training_set"])
    return bool(index and "images" in index["metrics"])


def _base_of(store: Store, trained: Result) -> Result:
    if not (base := store.find("base_weights", trained.manifest["inputs"]["base_weights"])):
        raise UserError(
            f"The base of the model {trained.fingerprint[:12]} is missing or damaged; build its recipe again."
        )
    return base


def _precision_here(trained_in: str, device: torch.device) -> str:
    """A GPU runs a 16-bit model in whichever 16-bit format it prefers. A CPU does only if they agree."""
    preferred = resolve_precision("auto")
    return (
        preferred if trained_in == preferred or (device.type == "cuda" and trained_in != "fp32") else "fp32"
    )


@torch.no_grad()
def _overflows(model: Any, tokenizer: Any) -> bool:
    """Whether a short text gets logits that are not finite, as Gemma's are in fp16."""
    ids = torch.tensor(
        [tokenizer.encode("The quick brown fox jumps over the lazy dog.\n")], device=model.device
    )
    with torch.autocast(model.device.type, torch.float16):
        return not model(input_ids=ids, use_cache=False).logits.isfinite().all()


def _was_trusted(store: Store, trained: Result, base: Result, shard: dict[str, Any] | None) -> bool:
    """Whether this project folder built it with `trust_remote_code`. Another's consent does not count."""
    built_here = History(store).latest(trained.fingerprint)
    code = {name for name in base.manifest["files"] if name.endswith(".py")} - {"shared_llama.py"}
    if built_here and (code or (shard and "tokenizer_code" in shard["inputs"])):
        return True
    for recipe, (_, fingerprint) in recipe_models(store).items():  # Its code may lie in another repository.
        with suppress(UserError):
            if fingerprint == trained.fingerprint and ResolvedRecipe(store, recipe).model.trust_remote_code:
                return True
    return False
