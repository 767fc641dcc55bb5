"""Finds a loaded model's language model, its towers and its experts."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lm_assets.models.families.configs import is_multimodal


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, which still runs the adapter, or any other as it is."""
    return getattr(model, "get_base_model", lambda: model)()


def decoder_of(model: Any) -> Any:
    """The innermost model that holds the token embedding. `get_decoder` is wrong for some."""
    embedding = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(inner for inner in reversed(models) if embedding in inner.modules())


def language_modules(model: Any) -> dict[str, Any]:
    """Every module but those of the towers, and of what joins them to the language model."""
    modules = dict(model.named_modules())
    if not is_multimodal(model.config.to_dict()):
        return modules
    language = {*decoder_of(model).modules(), *model.get_output_embeddings().modules()}
    return {name: module for name, module in modules.items() if module in language}


def freeze_towers(model: Any) -> None:
    """The vision and audio towers get no gradient from text, but weight decay would still shrink them."""
    modules = language_modules(model).values()
    language = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
    for parameter in model.parameters():
        if id(parameter) not in language:
            parameter.requires_grad_(False)


@dataclass(frozen=True)
class BareWeight:
    """A weight that is no linear layer: one matrix for each expert, or a router's."""

    module: Any
    matrices: int = 1
    """2 where each expert's gate and up projections lie in one matrix."""


def expert_weights(modules: dict[str, Any]) -> dict[str, BareWeight]:
    """The experts' weights by name. As in peft's `all-linear`, a router counts if it is called `gate`."""
    weights: dict[str, BareWeight] = {}
    for name, module in modules.items():
        if "experts" not in f"{name.rpartition('.')[2]} {type(module).__name__}".lower():
            continue
        stacks = [key for key, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
        weights |= {f"{name}.{key}": BareWeight(module, 2 if "gate_up" in key else 1) for key in stacks}
        router = modules.get(router_name := f"{name.rpartition('.')[0]}.gate")
        bare = not isinstance(router, nn.Linear) and getattr(getattr(router, "weight", None), "ndim", 0) == 2
        if stacks and bare:
            weights[f"{router_name}.weight"] = BareWeight(router)
    return weights
