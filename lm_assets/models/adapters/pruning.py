"""AdaLoRA's part in a step: its penalty before the update, and its pruning after."""

from typing import Any

import torch

from lm_assets.models.adapters.adapted import NewAdapter

_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")


class Pruner:
    def __init__(self, adapted: NewAdapter) -> None:
        self.layers, self.weight = adapted.layers, adapted.adapter.adalora.orthogonality
        self.tuner, self.config = adapted.peft.base_model, adapted.peft.peft_config["default"]

    def add_penalty_gradient(self) -> None:
        """peft adds this penalty only to a loss that it computes itself."""
        pairs = [(layer.lora_A["default"], layer.lora_B["default"].T) for layer in self.layers.values()]
        errors = [(f @ f.T - torch.eye(len(f), device=f.device)).norm() for pair in pairs for f in pair]
        (self.weight * torch.stack(errors).mean()).backward()

    def prune(self, step: int) -> None:
        allocator = self.tuner.rankallocator
        budget, due = allocator.budget_schedule(step)
        if due and budget >= allocator.init_bgt:
            allocator.update_ipt(self.tuner.model)  # peft fails when it is asked to prune nothing.
        else:
            self.tuner.update_and_allocate(step)

    def state_dict(self) -> dict[str, Any]:
        scores = {name: getattr(self.tuner.rankallocator, name) for name in _SCORES}
        return {"rank_pattern": self.config.rank_pattern, **scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.config.rank_pattern = state["rank_pattern"]
        device = self.tuner.model.device
        for name in _SCORES:
            scores = {key: value.to(device) for key, value in state[name].items()}
            setattr(self.tuner.rankallocator, name, scores)
