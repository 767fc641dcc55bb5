"""Stand-ins for the functions that make a tensor on a device, move it, or say where it is."""

from functools import wraps

import torch
from torch.utils._device import _device_constructors

from lm_assets_tests.simulated_gpu.device import CUDA
from lm_assets_tests.simulated_gpu.placement import Place, place_of, put, real_device, setting, thread
from lm_assets_tests.simulated_gpu.rules import note_copy

_REAL = torch._C.TensorBase
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_FROM_SHAPE = "empty empty_strided zeros ones full eye arange linspace rand randn randint randperm".split()  # noqa: SIM905
_FROM_TENSOR = ("empty", "zeros", "ones", "full")


def on_gpu(tensor):
    return not thread.in_kernel and place_of(tensor) is Place.GPU


def _place_named(device):
    return {"cuda": Place.GPU, "cpu": Place.HOST}.get(torch.device(device).type)


def patch_tensors(patch, gpu):
    _device_constructors()  # It is cached, and `with torch.device("meta")` must know the real functions.
    _patch_properties(patch, gpu)
    _patch_moves(patch, gpu)
    for name in _FROM_DATA:
        patch.setattr(torch, name, _from_data(getattr(torch, name)))
    for name in _FROM_SHAPE:
        patch.setattr(torch, name, _factory(gpu, getattr(torch, name), like=False))
    for name in _FROM_TENSOR:
        for owner, function in ((torch, f"{name}_like"), (torch.Tensor, f"new_{name}")):
            patch.setattr(owner, function, _factory(gpu, getattr(owner, function), like=True))

    def new_tensor(tensor, data, **options):
        return torch.tensor(data, **{"dtype": tensor.dtype, "device": tensor.device} | options)

    def by_device(lists, *args, group=torch._C._group_tensors_by_device_and_dtype):
        """Optimizers move tensors to the devices that this names."""
        groups = group(lists, *args).items()
        return {(members[0][0][0].device, dtype): members for (_, dtype), members in groups}

    patch.setattr(torch.Tensor, "new_tensor", new_tensor)
    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", by_device)


def _patch_properties(patch, gpu):
    def numpy(tensor, *, force=False):
        if on_gpu(tensor) and not force:
            gpu.refuse("numpy() of a tensor on the GPU")
        return _REAL.numpy(tensor.cpu(), force=force)

    def tolist(tensor):
        if on_gpu(tensor):
            note_copy(gpu, tensor, Place.GPU, Place.HOST, non_blocking=False)
        with setting("in_kernel", True):
            return _REAL.tolist(tensor)

    for name, value in {
        "device": property(lambda tensor: CUDA if on_gpu(tensor) else real_device(tensor)),
        "is_cuda": property(on_gpu),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "is_pinned": lambda tensor: place_of(tensor) is Place.PINNED,
        "record_stream": lambda tensor, stream: None,
        "numpy": numpy,
        "tolist": tolist,
    }.items():
        patch.setattr(torch.Tensor, name, value)


def _patch_moves(patch, gpu):
    def copied(tensor, place, **options):
        with setting("destination", place):
            moved = _REAL.to(tensor, copy=True, **options)
        if moved.requires_grad:  # Its gradient goes back to where it came from.
            source = tensor.device
            moved.grad_fn.register_hook(lambda gradients, _: (gradients[0].to(source),))
        return moved

    def to(tensor, *args, copy=False, **kwargs):
        if thread.in_kernel:
            return _REAL.to(tensor, *args, copy=copy, **kwargs)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and torch.is_tensor(args[0]):
            device = args[0].device
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        source, place = place_of(tensor), device and _place_named(device)
        if not place or tensor.is_meta:
            return _REAL.to(tensor, device=device, copy=copy, **options)
        if (place is Place.GPU) == (source is Place.GPU):
            return _REAL.to(tensor, copy=copy, **options)
        place = Place.PINNED if non_blocking and place is Place.HOST else place
        note_copy(gpu, tensor, source, place, non_blocking)
        return copied(tensor, place, **options)

    def pin_memory(tensor):
        if on_gpu(tensor):
            gpu.refuse("pin_memory() of a tensor on the GPU")
        return tensor if tensor.is_pinned() else copied(tensor, Place.PINNED)

    patch.setattr(torch.Tensor, "to", to)
    patch.setattr(torch.Tensor, "cpu", lambda tensor: to(tensor, "cpu"))
    patch.setattr(torch.Tensor, "cuda", lambda tensor, device=None, **options: to(tensor, CUDA, **options))
    patch.setattr(torch.Tensor, "pin_memory", pin_memory)


def _from_data(real):
    @wraps(real)
    def make(*args, device=None, pin_memory=False, **options):
        if thread.in_kernel or not (device and _place_named(device)):
            made = real(*args, device=device, **options)
        else:
            made = real(*args, device="cpu", **options).to(device)
        return made.pin_memory() if pin_memory else made

    return make


def _factory(gpu, real, like):
    """With `like`, the new tensor goes where the first argument is, unless a device is named."""

    @wraps(real)
    def make(*args, device=None, pin_memory=False, **options):
        place = _place_named(device) if device else None if like else Place.HOST
        place = Place.PINNED if pin_memory else place
        if thread.in_kernel or not place:
            return real(*args, device=device, **options)
        if place is Place.GPU and options.get("generator"):
            gpu.refuse(f"{real.__name__} has a generator of the CPU")
        with setting("destination", place):
            return put(gpu, real(*args, device=device and "cpu", **options), place)

    return make
