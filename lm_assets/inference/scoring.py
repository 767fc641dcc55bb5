"""A model's loss on given tokens."""

from functools import partial

import torch

from lm_assets.data.dataset.index import Examples, Segment
from lm_assets.data.dataset.remote_examples import in_batches, read_ahead
from lm_assets.models.batching.batches import count_targets
from lm_assets.models.hardware.precision import sum_dtype
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress

_VALIDATION_BATCH = 32


@torch.no_grad()
def validation_loss(network: Network, examples: Examples, log: Log) -> float:
    """The mean over all targets. Each process takes a share."""
    network.model.eval()
    progress, size = Progress(log, "Validating", len(examples)), _VALIDATION_BATCH * network.group.world_size
    loss, targets = torch.zeros((), dtype=sum_dtype(network.device), device=network.device), 0
    for indices in read_ahead(examples, in_batches(range(len(examples)), size), network.group):
        segments = [segment for index in indices for segment in examples[index]]
        batches = network.micro_batches(segments, streams=True)
        for losses in network.streams.run(partial(chunked_loss, network), batches):
            loss += losses.total
        targets += count_targets(segments)
        progress.update(indices[-1] + 1)
    network.group.all_reduce([loss])
    return float(loss) / targets


@torch.no_grad()
def segment_losses(network: Network, segments: list[Segment]) -> list[float]:
    """The sum over each segment's targets."""
    sums = [0.0] * len(segments)
    for batch in network.micro_batches(segments, alone=True):
        parts = chunked_loss(network, batch).each.cpu().double().split(batch.target_counts)
        for index, part in zip(batch.rows, parts, strict=True):
            sums[index] = float(part.sum())
    return sums
