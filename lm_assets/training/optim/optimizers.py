"""Creates the optimizer that a recipe names, and takes its steps."""

from typing import Any

import torch

from lm_assets.models.adapters.target_layers import linear_layers
from lm_assets.recipe.schema import Train
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.muon import Muon, hidden_matrices


def create_optimizer(
    model: Any, trainable: list[torch.Tensor], train: Train, steps: AdapterSteps | None = None
) -> torch.optim.Optimizer:
    matrices, options = _special_group(model, train)
    special = set(map(id, matrices))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if id(p) in special], **options},
        {"params": [p for p in trainable if p.ndim > 1 and id(p) not in special]},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = _optimizer(_by_rate(groups, steps.rate_factors if steps else {}), train)
    if steps:
        steps.precondition(optimizer)
    return optimizer


def _by_rate(groups: list[dict[str, Any]], factors: dict[torch.Tensor, float]) -> list[dict[str, Any]]:
    return [
        group | {"params": [p for p in group["params"] if factors.get(p, 1) == factor], "rate_factor": factor}
        for group in groups
        for factor in sorted({factors.get(p, 1) for p in group["params"]})
    ]


def _optimizer(groups: list[dict[str, Any]], train: Train) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {
        "lr": train.learning_rate,
        "betas": tuple(train.betas),
        "eps": 1e-8,
        "weight_decay": train.weight_decay,
    }
    if train.optimizer == "muon":
        return Muon(groups, **shared)
    if train.optimizer == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, **shared)
    if train.optimizer == "galore":
        from galore_torch import GaLoreAdamW
        from galore_torch.galore_projector import GaLoreProjector

        torch.serialization.add_safe_globals([GaLoreProjector])  # Its checkpoints hold these.
        return GaLoreAdamW(groups, no_deprecation_warning=True, **shared)
    return torch.optim.AdamW(groups, fused=True, **shared)


def _special_group(model: Any, train: Train) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """The matrices that get something other than AdamW's update, and their group's options."""
    if train.optimizer == "muon":
        return hidden_matrices(model), {"muon": True}
    linear = [layer.weight for layer in linear_layers(model).values()] if train.optimizer == "galore" else []
    projection = {
        "rank": train.galore.rank,
        "update_proj_gap": train.galore.update_gap,
        "scale": train.galore.scale,
        "proj_type": "std",
    }
    return [weight for weight in linear if min(weight.shape) > train.galore.rank], projection


def step_optimizer(optimizer: torch.optim.Optimizer, rate: float, broken: torch.Tensor) -> None:
    """Changes nothing where `broken` is true. The fused optimizer reads that on the device."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("rate_factor", 1)  # A checkpoint's groups may lack it.
    if optimizer.defaults.get("fused") and not broken.is_mps:
        optimizer.found_inf = broken.float()  # type: ignore[attr-defined]
    elif broken:
        return
    optimizer.step()
