"""The gradient of one step, in micro-batches that fit the device."""

from dataclasses import dataclass

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batches import MicroBatch, count_targets, lay_out
from lm_assets.models.loss import chunked_loss
from lm_assets.models.network import Network

_PROBE_TOKENS = 512
_MOST_TOKENS = 16384
_SHARE_OF_MEMORY = 0.8
# Two fp32 moments for each trained weight, and the head's chunk of logits in its three forms.
_OPTIMIZER_BYTES, _LOGIT_BYTES = 8, 2048 * 8


class TooLarge(Exception):
    """Memory ran out where a process cannot repeat a step alone. All must start again, with this budget."""


@dataclass(frozen=True)
class Step:
    """The counts are of the whole step, and the micro-batches are this process's."""

    segments: list[Segment]
    tokens: int
    targets: int
    budget: int
    batches: list[MicroBatch]

    @classmethod
    def of(cls, network: Network, segments: list[Segment]) -> "Step":
        tokens = sum(len(segment.ids) for segment in segments)
        budget = network.micro_batch_tokens
        return cls(
            segments, tokens, count_targets(segments), budget, list(network.micro_batches(segments, budget))
        )


def seed_all(*parts: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(parts).generate_state(1)[0]))


def add_gradients(network: Network, step: Step, *seed: int, loss_scale: float = 1.0) -> torch.Tensor:
    """Returns this process's part of the step's mean loss, without waiting for the device.

    The gradients are `loss_scale` times their true size.
    """
    loss = torch.zeros((), dtype=torch.float64, device=network.device)
    for number, batch in enumerate(step.batches):
        seed_all(*seed, network.group.process_rank, number)
        loss += chunked_loss(network, batch, max(step.targets, 1) / loss_scale).total
    return loss / max(step.targets, 1)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def fitting_budget(network: Network) -> int:
    """The tokens that a GPU has room for at once, going by what a small micro-batch keeps."""
    length = min(_PROBE_TOKENS, network.max_length)
    probe = [Segment(np.zeros(length, np.int64), np.ones(length, bool))] * (_PROBE_TOKENS // length)
    device, model = network.device, network.model.train()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    hidden, _ = network.decode(lay_out(probe, network.packed, device))
    per_token = (torch.cuda.max_memory_allocated(device) - before) / len(hidden)
    hidden.sum().backward()
    del hidden, _
    trained = sum(p.grad.numel() for p in model.parameters() if p.grad is not None)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free -= torch.cuda.memory_allocated(device) + _LOGIT_BYTES * model.config.get_text_config().vocab_size
    free -= _OPTIMIZER_BYTES * trained // (network.group.world_size if network.sharded else 1)
    model.zero_grad()
    return int(np.clip(_SHARE_OF_MEMORY * free / per_token, 256, _MOST_TOKENS))
