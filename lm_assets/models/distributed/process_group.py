"""This process's place among those that train together."""

import json
import os
import resource
import socket
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as distributed

from lm_assets.errors import UserError
from lm_assets.models.hardware.devices import default_device, gpu_count, local_processes
from lm_assets.models.hardware.precision import torch_dtype

# A process may wait for another that is fetching a model. The launcher sees a dead one at once.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    process_rank: int = 0
    world_size: int = 1
    accelerator: Any = None
    """accelerate's `Accelerator`. Only a process that has joined a group has one, and a server does not."""

    @classmethod
    def join(cls, precision: str) -> "ProcessGroup":
        from accelerate import Accelerator

        gpus, size = gpu_count(), int(os.environ["WORLD_SIZE"])
        if 0 < gpus < (here := local_processes()):
            raise UserError(f"train.processes: is {here}, but this machine has {gpus} GPUs; lower it.")
        if size > 1:
            backend, rendezvous = "nccl" if gpus else "gloo", os.environ["LM_ASSETS_RENDEZVOUS"]
            process_rank = int(os.environ["RANK"])
            store = _store(rendezvous, process_rank == 0, size)
            distributed.init_process_group(backend, None, _TIMEOUT, size, process_rank, store)
        accelerator = Accelerator(cpu=not gpus, mixed_precision="no" if precision == "fp32" else precision)
        if accelerator.num_processes != size:
            raise RuntimeError(f"accelerate started {accelerator.num_processes} of {size} processes")
        # Processes cannot share Apple's one GPU.
        device = accelerator.device if gpus else default_device() if size == 1 else torch.device("cpu")
        return cls(device, accelerator.process_index, size, accelerator)

    @property
    def is_main(self) -> bool:
        return self.process_rank == 0

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return f"{self.world_size} x {torch.cuda.get_device_name(self.device)}"
        if self.device.type == "mps":
            return "Apple's GPU (MPS)"
        return f"the CPU ({self.world_size} x {torch.get_num_threads()} threads)"

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        """The `Accelerator`'s autocast, or else torch's: for fp16 on a CPU, Apple's GPU and a server."""
        accelerator = self.accelerator
        mixed = accelerator and accelerator.native_amp and accelerator.mixed_precision == precision
        if mixed and accelerator.device.type == self.device.type:
            return accelerator.autocast()
        return torch.autocast(self.device.type, torch_dtype(precision), enabled=precision != "fp32")

    def all_reduce(self, tensors: list[Any]) -> None:
        """Replaces each tensor by its sum over the processes."""
        if self.world_size > 1:
            for tensor in tensors:
                tensor.copy_(self.accelerator.reduce(tensor, "sum"))

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's value. It travels as JSON, so that nothing from the network is unpickled."""
        if self.world_size == 1:
            return [value]
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        rows = self.accelerator.gather(self.accelerator.pad_across_processes(encoded))
        return [json.loads(bytes(row).rstrip(b"\0")) for row in rows.view(self.world_size, -1).tolist()]

    def peak_memory_gb(self) -> float:
        """This process's peak memory: on its GPU if it has one, else resident."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e9
        if self.device.type == "mps":  # torch keeps no peak there, but its allocator keeps what it has taken.
            return torch.mps.driver_allocated_memory() / 1e9
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _store(rendezvous: str, is_main: bool, size: int) -> Any:
    place = urlsplit(rendezvous)
    if place.scheme == "file":
        return distributed.FileStore(rendezvous.removeprefix("file://"), size)
    # Left to itself, torch would listen on every address of the machine.
    listener = socket.create_server((place.hostname, place.port)).detach() if is_main else None
    return distributed.TCPStore(
        place.hostname or "", place.port or 0, size, is_main, _TIMEOUT, master_listen_fd=listener
    )
