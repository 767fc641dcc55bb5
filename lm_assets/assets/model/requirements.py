"""Refuses a run that could not train, before anything is built for it."""

from dataclasses import replace
from importlib.util import find_spec

from lm_assets.assets.model.fitting import Device, Fit
from lm_assets.engine.node import Nodes
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.recorded import RecordedRecipe
from lm_assets.errors import UserError
from lm_assets.models.families.configs import DEQUANTIZED_ON_LOAD, quantization
from lm_assets.recipe.schema import Recipe


def require_extras(recipe: Recipe) -> None:
    for key, wanted, module, extra in (
        ("model.quantize", recipe.model.quantize != "none", "bitsandbytes", "bitsandbytes"),
        ("train.optimizer", recipe.train.optimizer == "adamw_8bit", "bitsandbytes", "bitsandbytes"),
        ("train.optimizer", recipe.train.optimizer == "galore", "galore_torch", "galore-torch"),
        ("tracking.trackers", "tensorboard" in recipe.tracking.trackers, "tensorboard", "tensorboard"),
    ):
        if wanted and not find_spec(module):
            raise UserError(f"{key}: needs {extra}; run `pip install {extra}`, or change the key.")


def require_memory(graph: Nodes) -> None:
    """A run that is resumed from its record has its weights already, and is simply tried."""
    resolved, index = graph.resolved, graph.node("training_set").stored()
    if not index or isinstance(resolved, RecordedRecipe):
        return
    train = replace(resolved.recipe.train, precision=resolved.precision)  # type: ignore[arg-type]
    if (fit := Fit.of(resolved, train, index.metrics, Device.of(resolved))) and not fit.fits:
        raise UserError(fit.refusal())


def check_quantization(resolved: ResolvedRecipe) -> None:
    """Refuses what a published quantization rules out, before the weights are fetched."""
    recipe, adapter = resolved.recipe, resolved.recipe.adapter
    published = quantization(resolved.config) if resolved.pretrained else None
    if published in DEQUANTIZED_ON_LOAD and recipe.model.quantize != "none":
        raise UserError(f"model.quantize: the model is published in {published} already; remove the key.")
    if published != "4bit":
        return
    for key, ruled_out, advice in (
        ("model.name", not find_spec("bitsandbytes"), "run `pip install bitsandbytes`"),
        ("adapter", not adapter, "add an adapter"),
        ("adapter.init", adapter and adapter.initialisation in ("pissa", "olora", "loftq"), "use `eva`"),
        ("train.sharding", recipe.train.sharding == "fsdp", "remove the key"),
        ("images.train", recipe.trains_vision, "remove the key"),
    ):
        if ruled_out:
            raise UserError(f"{key}: the model is published in 4 bits; {advice}, or name the original model.")
