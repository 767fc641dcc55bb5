"""Chooses the number format for this machine."""

import os
from functools import cache
from pathlib import Path
from typing import Any

_CPU_FEATURES = ("avx512_bf16", "amx_bf16")
_CPU_INFO = Path("/proc/cpuinfo")
# NVIDIA's driver, AMD's, and WSL's.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@cache
def resolve_precision(precision: str) -> str:
    if precision != "auto":
        return precision
    return "bf16" if _has_native_bf16() else "fp32"


def may_have_gpu() -> bool:
    """Told without torch, whose import would take most of the time of a plan or a run with nothing to do."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not _CPU_INFO.exists() or (not hidden and any(Path(driver).exists() for driver in _GPU_DRIVERS))


def _has_native_bf16() -> bool:
    if not may_have_gpu():
        return not set(_CPU_INFO.read_text().split()).isdisjoint(_CPU_FEATURES)
    import torch

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in _CPU_FEATURES)


def torch_dtype(precision: str) -> Any:
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
