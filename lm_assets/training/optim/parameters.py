"""The parameters that a process trains: all of a tensor, or its rows of a sharded one."""

from typing import Any

import torch

from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import is_sharded, local


class TrainableParameters:
    def __init__(self, model: Any, group: ProcessGroup) -> None:
        self.group = group
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.held = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.sharded = {name for name, parameter in self.parameters.items() if is_sharded(parameter)}
        self.best: dict[str, torch.Tensor] = {}
        self._foreach = group.device.type != "mps"

    @property
    def count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def take_gradients(self) -> None:
        """Once they are summed over the processes."""
        for name, held in self.held.items():
            gradient = self.parameters[name].grad
            # Without one, it had no part in the step's examples.
            held.grad = torch.zeros_like(held) if gradient is None else local(gradient)

    def divide_gradients(self, scale: float) -> None:
        gradients: list[Any] = [held.grad for held in self.held.values()]
        torch._foreach_div_(gradients, scale)

    def clip_grad_norm(self, most: float) -> torch.Tensor:
        """Returns the norm that the whole gradient had."""

        def squared(names: list[str]) -> torch.Tensor:
            gradients: list[Any] = [self.held[name].grad for name in names]
            return torch.nn.utils.get_total_norm(gradients, foreach=self._foreach).square()

        total = squared(whole) if (whole := [n for n in self.held if n not in self.sharded]) else 0.0
        if self.sharded:
            self.group.all_reduce([split := squared(sorted(self.sharded))])
            total = total + split
        norm: Any = total**0.5
        if most:
            torch.nn.utils.clip_grads_with_norm_(self.held.values(), most, norm, self._foreach)
        return norm

    def zero_grad(self) -> None:
        for tensor in (*self.parameters.values(), *self.held.values()):
            tensor.grad = None

    def mark_best(self) -> None:
        self.best = {name: held.detach().to("cpu", copy=True) for name, held in self.held.items()}

    def load(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            self.held[name].data.copy_(value)
