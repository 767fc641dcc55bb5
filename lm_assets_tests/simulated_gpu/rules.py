"""CUDA's rules for each operation: which tensors may meet, where the result lies, and when the host waits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lm_assets_tests.simulated_gpu.placement import Place, place_of, put, tensors_in, thread

aten = torch.ops.aten
_ON_HOST = (Place.HOST, Place.PINNED)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_JOINING = {aten.cat, aten.stack}
_NO_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.set_}
# The host needs their value, the size of their result, or their status.
_WAITING = {
    aten._local_scalar_dense,
    aten.equal,
    aten.allclose,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
    aten._linalg_eigh,
    aten._linalg_svd,
    aten._linalg_check_errors,
}


class CudaRules(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.active = gpu, True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled, and the guard against that is slow.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        if thread.in_kernel or not self.active or kind is aten._has_compatible_shallow_copy_type:
            return operation(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        places = [*map(place_of, inputs)]
        if Place.GPU in places:
            place = Place.GPU
            if not thread.destination:
                self._check(operation, args, kwargs, inputs, places)
        else:
            place = Place.HOST if kind is aten.lift_fresh or (places and all(places)) else None
        place = thread.destination or place
        if place is Place.GPU and not (operation.is_view or kind in _NO_KERNEL):
            self.gpu.kernels[kind.__name__] += 1
        return self.launch(_histogram if kind is aten.histc else operation, args, kwargs, place)

    def launch(self, function, args, kwargs, place):
        """Runs it as one kernel, of which only the results take memory."""
        thread.in_kernel = True
        try:
            results = function(*args, **kwargs)
        finally:
            thread.in_kernel = False
        for tensor in tensors_in([results]) if place else ():
            put(self.gpu, tensor, place)
        return results

    def compile(self, function, **_):
        """Stands in for `torch.compile`."""

        def compiled(*args, **kwargs):
            inputs = tensors_in((*args, *kwargs.values()))
            if thread.in_kernel or Place.GPU not in map(place_of, inputs):
                return function(*args, **kwargs)
            if any(tensor.ndim and place_of(tensor) in _ON_HOST for tensor in inputs):
                self.gpu.refuse(f"{function.__name__} mixes devices")
            self.gpu.kernels[function.__name__] += 1
            return self.launch(function, args, kwargs, Place.GPU)

        return compiled

    def _check(self, operation, args, kwargs, inputs, places):
        kind = operation.overloadpacket
        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place in _ON_HOST]
        if kind is aten.copy_:
            if on_host and (on_host[0].ndim or on_host[0] is args[0]):
                non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
                note_copy(self.gpu, args[1], place_of(args[1]), place_of(args[0]), non_blocking)
            return
        if kind in _INDEXING and place_of(args[0]) not in _ON_HOST:
            indices = tensors_in(args[1])
            if any(index.ndim and place_of(index) in _ON_HOST for index in indices):
                self.gpu.wait("an index from the host")
            elif any(index.dtype == torch.bool for index in indices) and not _fills(kind, args):
                self.gpu.wait("a mask as an index")
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        if on_host:  # Most kernels take a single number from the host, if they only read it.
            written = operation._schema.is_mutable and on_host[0] is inputs[0]
            if written or kind in _JOINING or any(tensor.ndim for tensor in on_host):
                self.gpu.refuse(f"{kind.__name__} mixes devices")
        if kwargs.get("generator"):
            self.gpu.refuse(f"{kind.__name__} has a generator of the CPU")
        if kind in _WAITING or (kind is aten.repeat_interleave and not kwargs.get("output_size")):
            self.gpu.wait(kind.__name__)


def note_copy(gpu, tensor, source, destination, non_blocking):
    """A copy between the host and the device. Only one with pinned memory can leave the host free."""
    if destination is Place.GPU:
        gpu.bytes_to_device += tensor.nbytes
    else:
        gpu.bytes_to_host += tensor.nbytes
    if not (non_blocking and Place.PINNED in (source, destination)):
        gpu.wait(f"a copy to the {'device' if destination is Place.GPU else 'host'}")


def _fills(kind, args):
    """Whether it is `tensor[mask] = number`, which torch turns into `masked_fill_`."""
    return kind is not aten.index and len(args[1]) == 1 and args[2].numel() == 1


def _histogram(values, *args, **kwargs):
    """Only CUDA's takes integers."""
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)
