"""Compares each fused module with the model's own code, on the inputs that a few tokens give it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lm_assets.models.kernels.attention import NAME, SHAPE_STEP, Boundaries
from lm_assets.models.probing import agree, in_mode, noise, unless_unsupported, with_gradients

Forward = Callable[..., Any]

# The relative errors that count as rounding, in fp32 and in 16 bits.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = (1e-4, 0.05), (1e-3, 0.1)


@torch.no_grad()
def differing_modules(decoder: Any, forwards: dict[Any, Forward]) -> set[Any]:
    """The modules whose fused forward gives another output, or whose class gets other gradients from it.

    Gradients are compared for the first module of each class.
    """
    if not forwards:
        return set()
    dtype = next(p.dtype for p in decoder.parameters() if p.is_floating_point() and not p.requires_grad)
    is_rounded, differing, comparing = dtype != torch.float32, set[Any](), list[Any]()
    gradients_agree: dict[type, bool] = {}

    def compare(module: Any, args: Any, kwargs: Any, plain: Any) -> None:
        if comparing:  # It was called by a module that is being compared.
            return
        comparing.append(module)
        fused = unless_unsupported(lambda: _first(forwards[module](*args, **kwargs)))
        if fused is None or not agree([fused], [_first(plain)], _OUTPUT_TOLERANCE[is_rounded]):
            differing.add(module)
        elif type(module) not in gradients_agree:
            probe = partial(_same_gradients, module, forwards[module], args, kwargs, is_rounded)
            gradients_agree[type(module)] = bool(unless_unsupported(probe))
        comparing.clear()

    ids = torch.arange(SHAPE_STEP, device=decoder.device)[None]
    inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
    if decoder.config._attn_implementation == NAME:
        edges = ids.new_tensor([0, SHAPE_STEP]).int()
        inputs |= {"position_ids": ids, "boundaries": Boundaries([SHAPE_STEP], edges)}
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(decoder.device.type, dtype, is_rounded, cache_enabled=False))
        stack.enter_context(in_mode(decoder, training=False))
        for module in forwards:
            stack.enter_context(module.register_forward_hook(compare, with_kwargs=True))
        decoder(**inputs)
    return differing | {module for module in forwards if not gradients_agree.get(type(module), True)}


def _same_gradients(module: Any, fused: Forward, args: Any, kwargs: Any, is_rounded: bool) -> bool:
    """At the module's input and at its adapters' weights."""
    x = (args[0] if args else kwargs["hidden_states"]).detach().requires_grad_()
    args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
    wanted = [
        x,
        *(weight for name, weight in module.named_parameters() if "lora_" in name and weight.requires_grad),
    ]

    def gradients(forward: Forward) -> list[torch.Tensor]:
        with torch.enable_grad():
            output = _first(forward(*args, **kwargs))
        with torch.autocast(x.device.type, enabled=False):
            return with_gradients(output, wanted)

    with _as_if_trained(module):
        return agree(gradients(fused), gradients(module.forward), _GRADIENT_TOLERANCE[is_rounded])


@contextmanager
def _as_if_trained(module: Any) -> Iterator[None]:
    """A new adapter's B is zero, which would hide every fault in the gradient that passes through it."""
    blank = [weight for name, weight in module.named_parameters() if "lora_B" in name and not weight.any()]
    for weight in blank:
        weight.copy_(0.02 * noise(weight.shape, seed=0).to(weight.device))
    try:
        yield
    finally:
        for weight in blank:
            weight.zero_()


def _first(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output
