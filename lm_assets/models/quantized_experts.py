"""Holds the stacked weights of a mixture of experts in NF4. transformers quantizes only linear layers.

bitsandbytes' own `replace_parameter_4bit` does not serve. Autograd would keep every layer's dequantized
experts for the backward pass, and peft would name an adapter's weights otherwise than on a plain model.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from lm_assets.models.families.structure import expert_weights, language_modules

_METHOD = "bitsandbytes_4bit_with_experts"
_BLOCK = 64
"""How many weights share a scale."""
_QUANTIZED_AT_ONCE = 2**24
"""On a CPU, quantizing takes many times its input in temporary memory."""
_DEQUANTIZED_AT_ONCE = 2**30
"""The CUDA kernel counts its weights in 32 bits."""


class QuantizedStack(nn.Module):
    """One matrix for each expert, in NF4. Its values are those of `quantize_4bit` on the whole stack."""

    codes: torch.Tensor
    scales: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.shape, self.dtype = weight.shape, weight.dtype
        parts = [
            quantize_4bit(nn.functional.pad(part, (0, -len(part) % _BLOCK)), None, None, _BLOCK, False, "nf4")
            for part in weight.detach().flatten().split(_QUANTIZED_AT_ONCE)
        ]
        self.register_buffer("codes", torch.cat([codes for codes, _ in parts]), persistent=False)
        self.register_buffer("scales", torch.cat([state.absmax for _, state in parts]), persistent=False)

    def dequantize(self, chosen: torch.Tensor | None = None) -> torch.Tensor:
        """Every expert's matrix, or those of the `chosen` ones. No block may then span two experts."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        codes, scales, shape = self.codes, self.scales, self.shape
        if chosen is not None:
            codes, scales = (part.view(shape[0], -1)[chosen].flatten() for part in (codes, scales))
            shape = torch.Size([len(chosen), *shape[1:]])
        state = partial(QuantState, blocksize=_BLOCK, quant_type="nf4", dtype=self.dtype)
        pieces = codes.split(_DEQUANTIZED_AT_ONCE // 2), scales.split(_DEQUANTIZED_AT_ONCE // _BLOCK)
        parts = [  # Each row is one block, since the AVX-512 kernel misreads a block that spans two rows.
            dequantize_4bit(piece.view(-1, 1), state(absmax, torch.Size([len(absmax), _BLOCK])))
            for piece, absmax in zip(*pieces, strict=True)
        ]
        blocks = torch.cat(parts) if len(parts) > 1 else parts[0]
        return blocks.flatten()[: shape.numel()].view(shape)

    def placeholder(self) -> nn.Parameter:
        """A parameter of the stack's shape that takes no memory. It is NaN, so that a use of it shows."""
        one = torch.full((), torch.nan, dtype=self.dtype, device=self.codes.device)
        return nn.Parameter(one.expand(self.shape), requires_grad=False)


class QuantizedExperts(nn.Module):
    """Mixed into the class of a layer's experts, whose stacked parameters are then placeholders.

    The weights are dequantized for one call. The backward pass makes that call again, so nothing is kept.
    """

    plain_class: type[nn.Module]
    quantized: Any
    """A `ModuleDict` with a `QuantizedStack` for each placeholder, by its name."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # peft adds its adapter by a parametrization, which it has removed by the time of the backward pass.
        adapters = {name: list(added) for name, added in getattr(self, "parametrizations", {}).items()}
        run = partial(self._run_dequantized, adapters, **kwargs)
        if torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False)
        if adapters or kwargs or len(args) != 3 or not self._has_common_form():
            return run(*args)
        hidden_states, top_k_index, top_k_weights = args
        plain, top_k_index, _ = self.dequantized_for(top_k_index)
        return plain.forward(hidden_states, top_k_index, top_k_weights)

    def dequantized_for(self, top_k_index: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor | slice]:
        """Ordinary experts for these tokens, the tokens' indices into them, and which of ours they are.

        For a few tokens, as in generating, only the experts that they are sent to are dequantized.
        """
        stacks = self.quantized.values()
        separable = all(stack.shape[1:].numel() % _BLOCK == 0 for stack in stacks)
        if not separable or any(top_k_index.numel() >= stack.shape[0] for stack in stacks):
            every = {name: stack.dequantize() for name, stack in self.quantized.items()}
            return self._plain_with(every), top_k_index, slice(None)
        chosen = (
            top_k_index.flatten()
        )  # With repeats, since counting distinct ones would wait for the device.
        weights = {name: stack.dequantize(chosen) for name, stack in self.quantized.items()}
        biases = {f"{name}_bias": getattr(self, f"{name}_bias")[chosen] for name in weights if self.has_bias}
        places = torch.arange(len(chosen), device=chosen.device).view_as(top_k_index)
        return self._plain_with(weights | biases | {"num_experts": len(chosen)}), places, chosen

    def _has_common_form(self) -> bool:
        """Whether it has transformers' interface for experts, and nothing for each but weights and biases."""
        return hasattr(self, "has_gate") and not getattr(self, "has_post_expert_norm", False)

    def _run_dequantized(self, adapters: dict[str, list[nn.Module]], *args: Any, **kwargs: Any) -> Any:
        weights = {
            name: nn.Sequential(*adapters.get(name, ()))(stack.dequantize())
            for name, stack in self.quantized.items()
        }
        return self._plain_with(weights).forward(*args, **kwargs)

    def _plain_with(self, attributes: dict[str, Any]) -> Any:
        """A shallow copy of the class that it had before, in which these attributes hide its own."""
        plain = object.__new__(self.plain_class)
        vars(plain).update(vars(self) | attributes)
        vars(plain).pop("forward", None)  # A wrapper that was set on this module would call it again.
        return plain


def quantize_experts(model: Any) -> None:
    """Quantizes the experts of a model that has no adapter yet. Its tensors may be fake, or on `meta`."""
    for name in _stack_names(model):
        _install(model, name, QuantizedStack(model.get_parameter(name)))


def dequantize_experts(model: Any) -> None:
    """Makes the experts ordinary again, with their rounded values. The model must have no adapter."""
    for module in [module for module in model.modules() if isinstance(module, QuantizedExperts)]:
        for name, stack in module.quantized.items():
            setattr(module, name, nn.Parameter(stack.dequantize()))
        del module.quantized
        module.__class__ = module.plain_class  # type: ignore[assignment]


def has_quantized_experts(model: Any) -> bool:
    return any(isinstance(module, QuantizedExperts) for module in model.modules())


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    """Changes a config so that `from_pretrained` also quantizes each stack of experts, as it reads it."""
    config.quant_method = _METHOD  # type: ignore[assignment]
    return config


def _stack_names(model: Any) -> list[str]:
    """The names of the experts' weights, without those of the routers."""
    return [name for name in expert_weights(language_modules(model)) if model.get_parameter(name).ndim == 3]


@cache
def _quantized_class(plain: type[nn.Module]) -> type[QuantizedExperts]:
    return type(f"Quantized{plain.__name__}", (QuantizedExperts, plain), {"plain_class": plain})


def _install(model: Any, name: str, stack: QuantizedStack) -> None:
    path, _, key = name.rpartition(".")
    if not isinstance(module := model.get_submodule(path), QuantizedExperts):
        module.__class__, module.quantized = _quantized_class(module.__class__), nn.ModuleDict()
    module.quantized[key] = stack
    setattr(module, key, stack.placeholder())


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    """transformers' 4-bit quantizer, which also takes the experts."""

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        self.stack_names = set(_stack_names(model))
        # They join the model last, since loading ends by clearing every buffer that is not saved.
        self.stacks: dict[str, QuantizedStack] = {}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.stack_names or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self, super().get_quantize_ops())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        while self.stacks:
            _install(model, *self.stacks.popitem())
        # peft and transformers know a 4-bit model by this name.
        model.quantization_method = self.quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES
        return super()._process_model_after_weight_loading(model, **kwargs)


class _Quantize(ConversionOps):
    """Quantizes the tensors that have just been read, and returns the parameters that take their place."""

    def __init__(self, quantizer: _Quantizer, for_linear_layers: ConversionOps) -> None:
        self.quantizer, self.for_linear_layers = quantizer, for_linear_layers

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> dict[str, Any]:
        parameters: dict[str, Any] = {}
        for name, value in input_dict.items():
            if name not in self.quantizer.stack_names:
                parameters |= self.for_linear_layers.convert({name: value}, **kwargs)
                continue
            weight = value[0] if isinstance(value, list) else value
            if weight.shape != (expected := kwargs["model"].get_parameter(name).shape):
                raise ValueError(f"{name} has the shape {tuple(weight.shape)}, and not {tuple(expected)}")
            self.quantizer.stacks[name] = QuantizedStack(weight)
            parameters[name] = self.quantizer.stacks[name].placeholder()
        return parameters
