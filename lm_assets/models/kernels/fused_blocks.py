"""The frozen parts of a Llama-like block, with hand-written backward passes that save and copy less."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from lm_assets.models import fallbacks
from lm_assets.models.families.structure import decoder_of, language_modules
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import packed_attention
from lm_assets.models.kernels.fused_lora import Projections, fusable, fused_lora_forward
from lm_assets.models.kernels.fusion_probe import differing_modules

# Only the families whose blocks are known to be these: others differ in small ways.
_PARTS = re.compile(
    r"(?:Llama|Mistral|Qwen[23]|Granite|Gemma[23]?)(RMSNorm|MLP|Attention)|Gemma4(?:Text)?(RMSNorm|MLP)"
)
_GATES = {
    "silu": (elementwise.swiglu, elementwise.swiglu_gradient),
    "gelu_pytorch_tanh": (elementwise.geglu, elementwise.geglu_gradient),
}


def fuse(model: Any) -> None:
    """Gives its fused forward to each module that has one, and that passes the probe with it."""
    modules = language_modules(model).values()  # The probe runs no tower.
    adapted = {layer: fused_lora_forward(layer) for layer in modules if isinstance(layer, LoraLayer)}
    if unfused := sum(forward is None for forward in adapted.values()):
        fallbacks.note("fusing", f"{unfused:,} adapted layers run peft's code, which is slower")
    decoder = decoder_of(model)
    if not any(block_part(module) == "MLP" for module in decoder.modules()):
        fallbacks.note("fusing", "this architecture's blocks run transformers' code, which is slower")
    candidates = {module: _fused_forward(module) for module in decoder.modules()} | adapted
    forwards = {module: forward for module, forward in candidates.items() if forward}
    for module in (differing := differing_modules(decoder, forwards)):
        fallbacks.note(
            "fusing", f"the fused {type(module).__name__} gives other numbers than this model's own"
        )
    for module in forwards.keys() - differing:
        module.forward = forwards[module]


def block_part(module: Any) -> str | None:
    """Which part of a known block a module is, if any. Remote code may reuse transformers' class names."""
    built_in = type(module).forward.__module__.startswith("transformers.")
    named = _PARTS.fullmatch(type(module).__name__)
    return named[1] or named[2] if named and built_in else None


def _fused_forward(module: Any) -> Callable[..., Any] | None:
    part, name = block_part(module), type(module).__name__
    if part == "RMSNorm" and hasattr(module, "weight") and not module.weight.requires_grad:
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return partial(_norm, module, torch.tensor(epsilon, device=module.weight.device))
    if part == "MLP":
        activation = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
        layers = module.gate_proj, module.up_proj, module.down_proj
        if activation in _GATES and all(map(fusable, layers)):
            return partial(_mlp, module, _GATES[activation], Projections(*layers[:2]), Projections(layers[2]))
    if part == "Attention" and all(map(fusable, layers := (module.q_proj, module.k_proj, module.v_proj))):
        options = {
            "sliding_window": getattr(
                module.config if name == "MistralAttention" else module, "sliding_window", None
            ),
            "softcap": module.attn_logit_softcapping if name == "Gemma2Attention" else None,
        }
        return partial(_attention, module, Projections(*layers), options)
    return None


def _gain(norm: Any) -> torch.Tensor:
    """Gemma 1 to 3 store each gain less one."""
    return 1 + norm.weight.float() if re.fullmatch(r"Gemma[23]?RMSNorm", type(norm).__name__) else norm.weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, module: Any, epsilon: torch.Tensor) -> torch.Tensor:
        normed, inverse = elementwise.norm(x, _gain(module), epsilon)
        ctx.save_for_backward(x, inverse)
        ctx.module = module
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        x, inverse = ctx.saved_tensors
        return elementwise.norm_gradient(x, _gain(ctx.module), inverse, gradient), None, None


def _norm(module: Any, epsilon: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return _Norm.apply(x.reshape(-1, x.shape[-1]), module, epsilon).view(x.shape)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gating: Any, first: Projections, second: Projections, x: Any, *factors: Any) -> Any:
        gated, ctx.gated_gradient = gating
        (gate, up), saved_first = first.forward(x)
        (output,), saved_second = second.forward(gated(gate, up))
        ctx.save_for_backward(x, gate, up, *saved_first, *saved_second)
        ctx.groups, ctx.cut = (first, second), len(saved_first)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        (first, second), (x, gate, up, *saved) = ctx.groups, ctx.saved_tensors
        early, late, outer = saved[: ctx.cut], saved[ctx.cut :], [gradient.contiguous()]
        grad_low_rank = second.low_rank_grad(late, outer)
        product, *inner = ctx.gated_gradient(gate, up, second.input_grad(late, outer, grad_low_rank))
        second_grads = second.factor_grads(product, late, outer, grad_low_rank)
        grad_low_rank = first.low_rank_grad(early, inner)
        grad_x = first.input_grad(early, inner, grad_low_rank) if ctx.needs_input_grad[3] else None
        return None, None, None, grad_x, *first.factor_grads(x, early, inner, grad_low_rank), *second_grads


def _mlp(module: Any, gating: Any, first: Projections, second: Projections, x: torch.Tensor) -> torch.Tensor:
    if not (first.active and second.active):
        return type(module).forward(module, x)
    return _Mlp.apply(gating, first, second, first.flat(x), *first.factors, *second.factors).view(x.shape)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, cos: Any, sin: Any) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return elementwise.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        cos, sin = ctx.saved_tensors
        return elementwise.rotate(gradient.contiguous(), cos, -sin), None, None


def _attention(module: Any, inputs: Projections, options: dict[str, Any], **arguments: Any) -> Any:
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
        **options,
    )
    return module.o_proj(mixed.flatten(2)), None
