"""Where each tensor is supposed to be. The mark is on its storage, so views share it."""

import threading
from contextlib import contextmanager
from enum import Enum

import torch

# CUDA's allocator hands out multiples of this.
_BLOCK_BYTES = 512
_storage_of = torch._C.TensorBase.untyped_storage
real_device = torch._C.TensorBase.device.__get__


class Place(Enum):
    GPU = "GPU"
    HOST = "host"
    PINNED = "pinned"


class _Thread(threading.local):
    in_kernel = False
    """Whether an operation is being computed. Its own code must see the CPU that it really runs on."""
    destination = None
    """Where the caller has asked for new tensors to be put."""


thread = _Thread()


@contextmanager
def setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


class _Allocation:
    """It lives as long as its storage, and then gives the memory back."""

    def __init__(self, place, memory):
        self.place, self.memory, self.size = place, memory, 0

    def resize(self, size):
        if self.memory and (size := size + -size % _BLOCK_BYTES) != self.size:
            self.memory.take(size - self.size)
            self.size = size

    def __del__(self):
        self.resize(0)


def place_of(tensor):
    """None for a tensor that torch made for itself, which is taken to be wherever it is needed."""
    try:
        return _storage_of(tensor).allocation.place
    except (AttributeError, RuntimeError):  # A sparse or a fake tensor has no storage to mark.
        return None


def put(gpu, tensor, place):
    """Marks a tensor that has no place yet, and counts its memory."""
    if tensor.is_meta or tensor.layout != torch.strided:
        return tensor
    storage = _storage_of(tensor)
    if not hasattr(storage, "allocation"):
        storage.allocation = _Allocation(place, {Place.GPU: gpu.memory, Place.PINNED: gpu.pinned}.get(place))
    storage.allocation.resize(storage.nbytes())
    return tensor


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
