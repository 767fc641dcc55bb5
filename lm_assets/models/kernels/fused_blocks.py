"""The frozen parts of a Llama-like block, with hand-written backward passes that save and copy less."""

from functools import partial
from typing import Any

import torch

from lm_assets.models import fallbacks
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import packed_attention
from lm_assets.models.kernels.fused_lora import Projections, fusable, fuse_lora

# Only the families whose blocks are known to be these: others differ in small ways.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite")


def fuse(model: Any) -> None:
    if unfused := fuse_lora(model):
        fallbacks.note("fusing", f"{unfused:,} adapted layers run peft's own code, which is slower")
    elif not any(type(module).__name__.removesuffix("MLP") in _FAMILIES for module in model.modules()):
        fallbacks.note("fusing", "this architecture's blocks run transformers' own code, which is slower")
    for module in model.modules():
        kind = type(module).__name__
        family = next((name for name in _FAMILIES if kind.startswith(name)), "")
        part = kind.removeprefix(family) if family else ""
        if part == "RMSNorm" and not module.weight.requires_grad:
            epsilon = torch.tensor(module.variance_epsilon, device=module.weight.device)
            module.forward = partial(_norm, module, epsilon)
        elif part == "MLP" and module.config.hidden_act == "silu":
            layers = module.gate_proj, module.up_proj, module.down_proj
            if all(map(fusable, layers)):
                module.forward = partial(_mlp, Projections(*layers[:2]), Projections(layers[2]))
        elif part == "Attention" and all(map(fusable, (module.q_proj, module.k_proj, module.v_proj))):
            window = getattr(module.config if family == "Mistral" else module, "sliding_window", None)
            module.forward = partial(
                _attention, module, Projections(module.q_proj, module.k_proj, module.v_proj), window
            )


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


def _mlp(first: Projections, second: Projections, x: torch.Tensor) -> torch.Tensor:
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
    if "boundaries" not in arguments:  # It is generating.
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
