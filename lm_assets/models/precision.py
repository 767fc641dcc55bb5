"""Chooses the number format for this machine."""

from functools import cache


@cache
def resolve_precision(precision: str) -> str:
    if precision != "auto":
        return precision
    import torch

    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16" if native else "fp32"
