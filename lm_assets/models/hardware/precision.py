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
    if not may_have_gpu():
        return "fp32" if set(_CPU_INFO.read_text().split()).isdisjoint(_CPU_FEATURES) else "bf16"
    import torch

    if not torch.cuda.is_available():
        return "bf16" if any(torch.cpu.get_capabilities().get(name) for name in _CPU_FEATURES) else "fp32"
    if has_native_bf16():
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"


def gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def may_have_gpu() -> bool:
    """Whether there may be a GPU. It avoids importing torch, which would take most of a plan's time."""
    return not _CPU_INFO.exists() or (not gpus_hidden() and any(Path(d).exists() for d in _GPU_DRIVERS))


def has_opened_gpu() -> bool:
    """Whether this process has opened a GPU's driver, on Linux. No fork of it could then use the GPU."""
    return any(os.path.realpath(link) in _GPU_DRIVERS for link in Path("/proc/self/fd").glob("*"))


def has_native_bf16() -> bool:
    """Whether the current CUDA GPU computes in bf16 without emulation."""
    import torch

    return torch.cuda.is_bf16_supported(including_emulation=False)


def torch_dtype(precision: str) -> Any:
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def sum_dtype(device: Any) -> Any:
    """The format that losses are added up in. Apple's GPUs have no float64."""
    import torch

    return torch.float32 if device.type == "mps" else torch.float64
