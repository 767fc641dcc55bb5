"""The parameters that a process trains: all of a tensor, or its rows of a sharded one."""

from typing import Any

import torch

from lm_assets.models.distributed import sharding
from lm_assets.models.distributed.process_group import ProcessGroup


class TrainableParameters:
    def __init__(self, model: Any, group: ProcessGroup) -> None:
        self.group = group
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.local = {name: sharding.local(p) for name, p in self.parameters.items()}
        self.sharded = {name for name, p in self.parameters.items() if sharding.is_sharded(p)}
        self.best: dict[str, torch.Tensor] = {}
        self._foreach = group.device.type != "mps"

    @property
    def count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def take_gradients(self) -> None:
        """Gives each local tensor its gradient, once the gradients are summed over the processes."""
        for name, tensor in self.local.items():
            gradient = self.parameters[name].grad
            # Without one, it had no part in the step's examples.
            tensor.grad = torch.zeros_like(tensor) if gradient is None else sharding.local(gradient)

    def divide_gradients(self, scale: float) -> None:
        gradients: list[Any] = [tensor.grad for tensor in self.local.values()]
        torch._foreach_div_(gradients, scale)

    def clip_grad_norm(self, most: float) -> torch.Tensor:
        """Returns the norm of the gradient over all processes, before it was clipped."""

        def squared(names: list[str]) -> torch.Tensor:
            gradients: list[Any] = [self.local[name].grad for name in names]
            return torch.nn.utils.get_total_norm(gradients, foreach=self._foreach).square()

        replicated = [name for name in self.local if name not in self.sharded]
        total = squared(replicated) if replicated else 0.0
        if self.sharded:
            self.group.all_reduce([split := squared(sorted(self.sharded))])
            total = total + split
        norm: Any = total**0.5
        if most:
            torch.nn.utils.clip_grads_with_norm_(self.local.values(), most, norm, self._foreach)
        return norm

    def zero_grad(self) -> None:
        for tensor in (*self.parameters.values(), *self.local.values()):
            tensor.grad = None

    def mark_best(self) -> None:
        self.best = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.local.items()}

    def load(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            self.local[name].data.copy_(value)
