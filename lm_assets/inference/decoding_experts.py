"""Adapters on experts and routers, for generating. peft would add them to the whole weight at every pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch.func import functional_call
from torch.nn.functional import pad
from transformers.integrations import moe

from lm_assets.models.quantized_experts import QuantizedExperts

ALIGNED = 8
"""A GPU's fast matrix products, and all grouped ones, need widths that are a multiple of this."""

_Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""By the name of a stack of weights, its adapter as (experts, inputs, rank) and (experts, rank, outputs)."""


def is_active(layer: Any) -> bool:
    """Whether a peft layer applies our one adapter, which is neither disabled nor merged."""
    return list(layer.r) == ["default"] and not (layer.disable_adapters or layer.merged_adapters)


def bare_weight_forwards(model: Any) -> dict[Any, Callable[..., Any]]:
    """Faster forward functions for those of peft's wrappers of bare weights that can have one."""
    nested: dict[Any, list[Any]] = {}
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            nested.setdefault(module.get_base_layer(), []).append(module)
    forwards: dict[Any, Callable[..., Any]] = {}
    for base, wrappers in nested.items():
        weights = [wrapper.get_param() for wrapper in wrappers]
        if not all(map(is_active, wrappers)):
            continue
        if all(weight.ndim == 2 for weight in weights):  # A router is small enough for a merged copy.
            merged = {w.parameter_name: w.get_param() + w.get_delta_weight("default") for w in wrappers}
            forwards[wrappers[0]] = partial(_with_weights, base, merged)
        elif _runs_grouped(base) and all(weight.ndim == 3 for weight in weights):
            forwards[wrappers[0]] = partial(_experts, base, {w.parameter_name: _factors(w) for w in wrappers})
    return forwards


def _with_weights(module: Any, weights: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    return functional_call(module, weights, args, kwargs)


def _runs_grouped(experts: Any) -> bool:
    """Whether these experts have transformers' common form, which `_experts` computes."""
    common = hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False)
    return common and experts.config._experts_implementation != "eager"


def _factors(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor]:
    count, dtype = wrapper.num_experts, wrapper.get_param().dtype
    down = wrapper.lora_A["default"].weight.unflatten(0, (count, -1))
    up = (wrapper.lora_B["default"].weight * wrapper.scaling["default"]).unflatten(1, (-1, count))
    filler = -down.shape[1] % ALIGNED
    down, up = pad(down, (0, 0, 0, filler)), pad(up.permute(2, 0, 1), (0, filler))
    return down.to(dtype).contiguous().mT, up.to(dtype).contiguous().mT


def _experts(
    experts: Any,
    factors: _Factors,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: Any,
) -> torch.Tensor:
    """Sorts the tokens by expert, and multiplies each by its expert's weights and its expert's adapter."""
    if isinstance(experts, QuantizedExperts):
        experts, top_k_index, used = experts.dequantized_for(top_k_index)
        factors = {name: (down.mT[used].mT, up.mT[used].mT) for name, (down, up) in factors.items()}
    chosen, order = top_k_index.flatten().sort()
    every = torch.arange(experts.down_proj.shape[0], device=chosen.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)

    def project(name: str, rows: torch.Tensor) -> torch.Tensor:
        weight = getattr(experts, name)
        output = moe._grouped_mm(rows, weight if experts.is_transposed else weight.mT, ends)
        if name in factors:
            output += moe._grouped_mm(moe._grouped_mm(rows, factors[name][0], ends), factors[name][1], ends)
        return output.add_(getattr(experts, f"{name}_bias")[chosen]) if experts.has_bias else output

    rows = hidden_states[order // top_k_index.shape[1]]
    if experts.has_gate:
        output = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    else:
        output = project("down_proj", experts.act_fn(project("up_proj", rows)))
    by_token = torch.empty_like(output).index_copy_(0, order, output).unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
