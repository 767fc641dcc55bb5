"""The summed token loss. The head runs on target positions only, a chunk at a time."""

import torch
from torch.nn.functional import cross_entropy, pad

from lm_assets.data.index import Examples
from lm_assets.models.batches import SHAPE_STEP, MicroBatch, count_targets
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.training.ranks import Ranks

_CHUNK = {"cpu": 256, "cuda": 2048}
_IGNORED = -100
_VALIDATION_BATCH = 32


def summed_loss(network: Network, batch: MicroBatch, step_targets: int | None = None) -> torch.Tensor:
    """Given the whole step's count of targets, this also adds the micro-batch's share of the gradient."""
    total = torch.zeros((), dtype=torch.float64, device=network.device)
    if not len(batch.labels):
        return total
    hidden, head = network.decode(batch)
    filler = -len(batch.labels) % SHAPE_STEP
    chosen = pad(hidden[batch.predicting], (0, 0, 0, filler))
    labels = pad(batch.labels, (0, filler), value=_IGNORED)
    size, gradients = _CHUNK[network.device.type], []
    for rows, answers in zip(chosen.detach().split(size), labels.split(size), strict=True):
        rows.requires_grad_(step_targets is not None)
        loss = cross_entropy(head(rows).float(), answers, ignore_index=_IGNORED, reduction="sum")
        total += loss.detach()
        if step_targets is not None:
            (loss / step_targets).backward()
            gradients.append(rows.grad)
    if gradients and chosen.requires_grad:
        chosen.backward(torch.cat(gradients))  # type: ignore[arg-type]
    return total


@torch.no_grad()
def validation_loss(network: Network, examples: Examples, ranks: Ranks, log: Log) -> float:
    network.model.eval()
    mine = range(ranks.rank, len(examples), ranks.size)
    progress, loss, targets = Progress(log, "Validating", len(mine)), torch.zeros((), dtype=torch.float64), 0
    for start in range(0, len(mine), _VALIDATION_BATCH):
        segments = [
            segment for index in mine[start : start + _VALIDATION_BATCH] for segment in examples[index]
        ]
        for batch in network.micro_batches(segments):
            loss = loss + summed_loss(network, batch)
        targets += count_targets(segments)
        progress.update(start + _VALIDATION_BATCH)
    all_loss, all_targets = ranks.total(loss, targets)
    return all_loss / all_targets
