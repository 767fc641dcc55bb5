"""Muon for the hidden layers' matrices, and AdamW for the other parameters, as one optimizer.

`torch.optim.Muon` takes only matrices, and orthogonalizes in bf16 even on devices that emulate it.

Here that is done in bf16 only on a GPU that has it, and otherwise in fp32.
"""

from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw
from transformers.pytorch_utils import Conv1D

from lm_assets.models.hardware.precision import has_native_bf16

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# An AdamW update has about this root mean square. With the same, both take one learning rate.
_UPDATE_SIZE = 0.2


def hidden_matrices(model: Any) -> list[torch.Tensor]:
    """The weights of linear layers, an adapter's included, but not of the output head."""
    head = set(model.get_output_embeddings().parameters())
    weights = (module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D))
    return [weight for weight in weights if weight not in head]


class Muon(torch.optim.Optimizer):
    """Muon in the groups that set `muon`, and AdamW in the rest. The first beta is Muon's momentum."""

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        super().__init__(groups, defaults | {"muon": False})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                (_muon if group["muon"] else _adamw)(parameter, self.state[parameter], group)


def _muon(parameter: Any, state: dict[str, torch.Tensor], group: dict[str, Any]) -> None:
    if not state:
        state["momentum"] = torch.zeros_like(parameter)
    beta, rate = group["betas"][0], group["lr"]
    update = _orthogonalized(parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - beta), beta))
    parameter.mul_(1 - rate * group["weight_decay"])
    parameter.sub_(update, alpha=rate * _UPDATE_SIZE * max(parameter.shape) ** 0.5)


def _adamw(parameter: Any, state: dict[str, torch.Tensor], group: dict[str, Any]) -> None:
    if not state:
        state |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        state["step"] = torch.zeros(())
    (beta1, beta2), options = group["betas"], {key: group[key] for key in ("lr", "weight_decay", "eps")}
    options |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
    first, second = state["exp_avg"], state["exp_avg_sq"]
    adamw([parameter], [parameter.grad], [first], [second], [], [state["step"]], **options)


def _orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """A matrix with the same singular vectors, and with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-7), _NEWTON_SCHULZ
    if x.is_cuda and has_native_bf16():
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
