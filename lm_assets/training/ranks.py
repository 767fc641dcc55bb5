"""This process's place among those that train together."""

import os
import resource
import sys
from dataclasses import dataclass

import torch
import torch.distributed as distributed

from lm_assets.errors import UserError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        from accelerate import Accelerator

        gpus, size = torch.cuda.device_count(), int(os.environ["WORLD_SIZE"])
        if 0 < gpus < size:
            raise UserError(f"train.processes: is {size}, but this machine has {gpus} GPUs; lower it.")
        if size > 1:
            # Meeting through a file opens no port to the network.
            meeting = f"file://{os.environ['LM_ASSETS_RENDEZVOUS']}"
            distributed.init_process_group(
                "nccl" if gpus else "gloo", meeting, world_size=size, rank=int(os.environ["RANK"])
            )
        accelerator = Accelerator(cpu=not gpus)
        if accelerator.num_processes != size:
            raise RuntimeError(f"accelerate started {accelerator.num_processes} of {size} processes")
        device = accelerator.device if gpus else torch.device("cpu")
        return cls(device, accelerator.process_index, size)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return f"{self.size} x {torch.cuda.get_device_name(self.device)}"
        return f"the CPU ({self.size} x {torch.get_num_threads()} threads)"

    def total(self, *values: float | torch.Tensor) -> list[float]:
        sums = torch.stack([torch.as_tensor(v, dtype=torch.float64, device=self.device) for v in values])
        if self.size > 1:
            distributed.all_reduce(sums)
        return sums.tolist()

    def sum_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.grad is None:  # It had no part in this rank's examples.
                parameter.grad = torch.zeros_like(parameter)
        if self.size > 1:
            for pending in [distributed.all_reduce(p.grad, async_op=True) for p in parameters]:
                pending.wait()

    def peak_memory_gb(self) -> float:
        """The largest that this process has been: on its GPU if it has one, else resident."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e9
        return (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024)
            / 1e9
        )
