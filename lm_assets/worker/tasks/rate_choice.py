"""Settles a job's `learning_rate: auto`, from its model."""

import math

import torch

from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.order import Budget
from lm_assets.data.dataset.remote_examples import read_ahead
from lm_assets.errors import UserError
from lm_assets.models.distributed.sharding import is_sharded, local
from lm_assets.models.network import Network
from lm_assets.training.optim import auto_rate
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.noise_tolerance import noise_tolerance
from lm_assets.worker.job import Job, TrainTask


def choose_rate(
    job: Job[TrainTask], budget: Budget, network: Network, examples: Examples, steps: AdapterSteps | None
) -> float:
    objective = job.task.objective
    if steps:
        (indices,) = read_ahead(examples, [budget.examples(1)], network.group, ahead=0)
        segments = [segment for index in indices for segment in examples[index]]
        rate = auto_rate.for_adapter(budget, objective, noise_tolerance(network, steps, segments))
    elif job.model.init == "random":
        rate = auto_rate.from_scratch(budget, network.model.get_input_embeddings().weight.shape[1])
    else:
        rate = auto_rate.for_all_weights(budget, objective, _weight_size(network))
    rate = network.group.all_gather(rate)[0]  # Cards may round differently, and all must take one step.
    if not 0 < rate < math.inf:
        raise UserError(
            "train.learning_rate: `auto` met weights that are zero or not finite; check the model."
        )
    if rate < job.train.min_learning_rate:
        raise UserError(f"train.min_learning_rate: is above the rate that `auto` chose, {rate:g}; lower it.")
    return rate


@torch.no_grad()
def _weight_size(network: Network) -> float:
    """The root mean square of the median matrix."""
    matrices = [weight for weight in network.model.parameters() if weight.requires_grad and weight.ndim > 1]
    counts = [w.numel() * (1 if is_sharded(w) else network.group.world_size) for w in matrices]
    squares = [local(weight).square().sum() / count for weight, count in zip(matrices, counts, strict=True)]
    network.group.all_reduce([together := torch.stack(squares)])
    return float(together.cpu().median().sqrt())
