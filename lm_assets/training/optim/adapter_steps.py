"""How an adapter's factors step, whatever the optimizer: LoRA+, and EVA's preconditioner."""

from collections.abc import Mapping
from typing import Any

import torch

from lm_assets.models.eva.preconditioner import Preconditioner

# The preconditioner shrinks a step several times. This gives that back, so that the usual rates still hold.
_PRECONDITIONED_RATE = 4


class AdapterSteps:
    """Each adapter matrix's rate factor and preconditioner. `preconditioners` are by the layer's name."""

    def __init__(self, model: Any, lora_plus: float, preconditioners: Mapping[str, Preconditioner]) -> None:
        self.rate_factors: dict[torch.Tensor, float] = {}
        """Each factor of the adapter, with what its learning rate is multiplied by."""
        self.preconditioners: dict[torch.Tensor, Preconditioner] = {}
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        for name, parameter in model.named_parameters():
            layer, _, rest = name.rpartition(".lora_")
            if (factor := rest.partition(".")[0]) in ("A", "B", "E"):
                preconditioner = preconditioners.get(layer)
                plus = lora_plus if factor == "B" else 1
                self.rate_factors[parameter] = plus * (_PRECONDITIONED_RATE if preconditioner else 1)
                if preconditioner and factor == "A":
                    self.preconditioners[parameter] = preconditioner

    def precondition(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer sees A's gradient times P, and its update is multiplied by P again."""
        optimizer.register_step_pre_hook(self._whiten_gradients)
        optimizer.register_step_post_hook(self._whiten_updates)

    @torch.no_grad()
    def _whiten_gradients(self, *_: Any) -> None:
        for factor, preconditioner in self.preconditioners.items():
            assert factor.grad is not None
            self._before[factor] = factor.clone()
            factor.grad.copy_(preconditioner(factor.grad))

    @torch.no_grad()
    def _whiten_updates(self, *_: Any) -> None:
        for factor, preconditioner in self.preconditioners.items():
            start = self._before.pop(factor)
            factor.copy_(start + preconditioner(factor - start))
