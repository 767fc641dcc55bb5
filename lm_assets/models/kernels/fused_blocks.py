"""The frozen parts of a Llama-like block, with hand-written backward passes that save and copy less."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lm_assets.models import fallbacks
from lm_assets.models.families.structure import decoder_of
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import NAME, SHAPE_STEP, Boundaries, packed_attention
from lm_assets.models.kernels.fused_lora import Projections, fusable, fuse_lora
from lm_assets.models.probing import in_mode

# Only the families whose blocks are known to be these: others differ in small ways.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite")


def fuse(model: Any) -> None:
    if unfused := fuse_lora(model):
        fallbacks.note("fusing", f"{unfused:,} adapted layers run peft's code, which is slower")
    decoder = decoder_of(model)
    if not any(block_part(module) == "MLP" for module in decoder.modules()):
        fallbacks.note("fusing", "this architecture's blocks run transformers' code, which is slower")
    forwards = {module: forward for module in decoder.modules() if (forward := _fused_forward(module))}
    for module in (differing := _differing(decoder, forwards)):
        fallbacks.note("fusing", f"this model's {type(module).__name__} is unusual, and runs unfused")
    for module in forwards.keys() - differing:
        module.forward = forwards[module]


def block_part(module: Any) -> str | None:
    """Which part of a known block a module is, if any. Remote code may reuse transformers' class names."""
    built_in = type(module).forward.__module__.startswith("transformers.")
    named = re.fullmatch(f"(?:{'|'.join(_FAMILIES)})(RMSNorm|MLP|Attention)", type(module).__name__)
    return named[1] if named and built_in else None


def _fused_forward(module: Any) -> Callable[..., Any] | None:
    part = block_part(module)
    if part == "RMSNorm" and not module.weight.requires_grad:
        return partial(_norm, module, torch.tensor(module.variance_epsilon, device=module.weight.device))
    if part == "MLP" and module.config.hidden_act == "silu":
        layers = module.gate_proj, module.up_proj, module.down_proj
        if all(map(fusable, layers)):
            return partial(_mlp, module, Projections(*layers[:2]), Projections(layers[2]))
    if part == "Attention" and all(map(fusable, (module.q_proj, module.k_proj, module.v_proj))):
        mistral = type(module).__name__.startswith("Mistral")
        window = getattr(module.config if mistral else module, "sliding_window", None)
        return partial(_attention, module, Projections(module.q_proj, module.k_proj, module.v_proj), window)
    return None


@torch.no_grad()
def _differing(decoder: Any, forwards: dict[Any, Callable[..., Any]]) -> set[Any]:
    """The modules whose plain forward and fused forward disagree on the same input."""
    differing: set[Any] = set()

    def compare(module: Any, args: Any, kwargs: Any, plain: Any) -> None:
        fused = forwards[module](*args, **kwargs)
        plain, fused = ((x[0] if isinstance(x, tuple) else x).float() for x in (plain, fused))
        if (fused - plain).norm() > (1e-4 if dtype == torch.float32 else 0.05) * plain.norm():
            differing.add(module)

    dtype = next(p.dtype for p in decoder.parameters() if not p.requires_grad) if forwards else None
    if dtype:
        ids = torch.arange(SHAPE_STEP, device=decoder.device)[None]
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": ids, "use_cache": False}
        if decoder.config._attn_implementation == NAME:
            inputs["boundaries"] = Boundaries([SHAPE_STEP], ids.new_tensor([0, SHAPE_STEP]).int())
        with ExitStack() as hooks, torch.autocast(decoder.device.type, dtype, dtype != torch.float32):
            for module in forwards:
                hooks.enter_context(module.register_forward_hook(compare, with_kwargs=True))
            with in_mode(decoder, training=False):
                decoder(**inputs)
    return differing


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, module: Any, epsilon: torch.Tensor) -> torch.Tensor:
        normed, inverse = elementwise.norm(x, module.weight, epsilon)
        ctx.save_for_backward(x, inverse)
        ctx.module = module
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        x, inverse = ctx.saved_tensors
        return elementwise.norm_gradient(x, ctx.module.weight, inverse, gradient), None, None


def _norm(module: Any, epsilon: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return _Norm.apply(x.reshape(-1, x.shape[-1]), module, epsilon).view(x.shape)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Projections, second: Projections, x: Any, *factors: Any) -> torch.Tensor:
        (gate, up), saved_first = first.forward(x)
        (output,), saved_second = second.forward(elementwise.swiglu(gate, up))
        ctx.save_for_backward(x, gate, up, *saved_first, *saved_second)
        ctx.groups, ctx.cut = (first, second), len(saved_first)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        (first, second), (x, gate, up, *saved) = ctx.groups, ctx.saved_tensors
        early, late, outer = saved[: ctx.cut], saved[ctx.cut :], [gradient.contiguous()]
        grad_low_rank = second.low_rank_grad(late, outer)
        product, *inner = elementwise.swiglu_gradient(gate, up, second.input_grad(late, outer, grad_low_rank))
        second_grads = second.factor_grads(product, late, outer, grad_low_rank)
        grad_low_rank = first.low_rank_grad(early, inner)
        grad_x = first.input_grad(early, inner, grad_low_rank) if ctx.needs_input_grad[2] else None
        return None, None, grad_x, *first.factor_grads(x, early, inner, grad_low_rank), *second_grads


def _mlp(module: Any, first: Projections, second: Projections, x: torch.Tensor) -> torch.Tensor:
    if not (first.active and second.active):
        return type(module).forward(module, x)
    return _Mlp.apply(first, second, first.flat(x), *first.factors, *second.factors).view(x.shape)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, cos: Any, sin: Any) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return elementwise.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        cos, sin = ctx.saved_tensors
        return elementwise.rotate(gradient.contiguous(), cos, -sin), None, None


def _attention(module: Any, inputs: Projections, window: int | None, **arguments: Any) -> Any:
    if "boundaries" not in arguments or not inputs.active:  # Without them, it is generating.
        return type(module).forward(module, **arguments)
    x = arguments["hidden_states"].squeeze(0)
    query, key, value = (part.view(len(x), -1, module.head_dim) for part in inputs(x))
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (part[0, :, None] for part in arguments["position_embeddings"])
    half = module.head_dim // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
    parts = _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin), value
    query, key, value = (part.transpose(0, 1).unsqueeze(0) for part in parts)
    mixed, _ = packed_attention(
        module,
        query,
        key,
        value,
        arguments.get("attention_mask"),
        boundaries=arguments["boundaries"],
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        sliding_window=window,
    )
    return module.o_proj(mixed.flatten(2)), None
