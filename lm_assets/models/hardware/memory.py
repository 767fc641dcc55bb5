"""How much memory this process may take on its device, and whether an error means that it ran out."""

import ctypes
import math
import os
import platform

import psutil
import torch

from lm_assets.models.hardware import host_memory
from lm_assets.models.hardware.costs import RUNTIME_BYTES
from lm_assets.models.hardware.devices import local_processes

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _USUAL_MMAP_MAX = -1, -4, 65536
# Giving back every tensor of a few megabytes would save a tenth more, and take half as long again.
_SPARE_HEAP = 128 << 20
_NEAR_LIMIT = 0.9
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_allowed = math.inf


def out_of_memory(error: BaseException) -> bool:
    by_message = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
    return by_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def allow(device: torch.device, memory_gb: float | None) -> None:
    """Applies a job's `train.memory_gb`. Each GPU may use that much, and a CPU's processes share it."""
    global _allowed
    _allowed = memory_gb * 1e9 / _sharers(device) if memory_gb else math.inf
    if memory_gb and device.type == "cuda":
        share = (_allowed - RUNTIME_BYTES) / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), device)


def limit_bytes(device: torch.device) -> float:
    """The most that this process can hold: what it has and what is free, within `train.memory_gb`."""
    if device.type == "cuda":
        reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + RUNTIME_BYTES
    else:
        reachable = _used_bytes(device) + host_memory.free_bytes() / _sharers(device)
    return min(reachable, _allowed)


def available_bytes(device: torch.device) -> int:
    """What this process can still allocate."""
    return max(int(limit_bytes(device) - _used_bytes(device)), 0)


def spare_host_memory() -> None:
    """Trades a little of a CPU's speed for memory. It must come before the first matrix product.

    glibc then gives freed memory back, and the matrix library keeps fewer kernels.
    """
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "512")
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _SPARE_HEAP)
        _GLIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def release_gaps_near_limit() -> None:
    """Gives back the free pages between a CPU's tensors, which glibc keeps while their neighbours live.

    Each block's kept input leaves such gaps. Taking the pages again is slow, so this waits for the need.
    """
    cpu = torch.device("cpu")
    if _GLIBC and _used_bytes(cpu) > _NEAR_LIMIT * limit_bytes(cpu):
        _GLIBC.malloc_trim(0)


def _used_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) + RUNTIME_BYTES
    return psutil.Process().memory_info().rss


def _sharers(device: torch.device) -> int:
    return 1 if device.type == "cuda" else local_processes()
