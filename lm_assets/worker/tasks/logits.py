"""Computes a plain model's logits for a few tokens in fp32, without an fp32 copy of its weights."""

from typing import Any

import numpy as np
import torch
from torch import nn

from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.structure import language_modules
from lm_assets.models.loading import load_model
from lm_assets.progress import Log
from lm_assets.worker.job import LOGITS, Job, LogitsTask


@torch.no_grad()
def run(job: Job[LogitsTask], group: ProcessGroup, log: Log) -> dict[str, Any]:
    model = load_model(job.base, "auto", torch.device("cpu"), trusted=job.model.trust_remote_code).eval()
    _compute_in_fp32(model)
    ids = torch.tensor([job.task.tokens])
    exact = model(input_ids=ids, use_cache=False).logits[0]
    _round_outputs_to_bf16(model)
    rounded = model(input_ids=ids, use_cache=False).logits[0]
    np.save(job.output / LOGITS, torch.stack([exact, rounded]).float().numpy())
    return {}


def _compute_in_fp32(model: Any) -> None:
    """Turns each block's weights to fp32 only while it runs, and the embedding and the head for good."""
    modules = language_modules(model).values()
    lists = [module for module in modules if isinstance(module, nn.ModuleList)]
    stack = max(lists, key=_size, default=nn.ModuleList())
    in_blocks = {id(weight) for block in stack for weight in block.parameters()}
    _widen([w for module in modules for w in module.parameters(recurse=False) if id(w) not in in_blocks])
    stored: list[tuple[torch.Tensor, torch.Tensor]] = []

    def restore(*_: Any) -> None:
        while stored:
            weight, data = stored.pop()
            weight.data = data

    for block in stack:
        block.register_forward_pre_hook(lambda block, _: stored.extend(_widen(list(block.parameters()))))
        block.register_forward_hook(restore)


def _round_outputs_to_bf16(model: Any) -> None:
    def rounded(module: nn.Module, inputs: Any, output: Any) -> Any:
        return output.bfloat16().to(output.dtype) if isinstance(output, torch.Tensor) else output

    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_hook(rounded)


def _widen(weights: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Turns the weights to fp32 in place, and returns each with what it held."""
    before = [(weight, weight.data) for weight in weights if weight.is_floating_point()]
    for weight, data in before:
        weight.data = data.float()
    return before


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
