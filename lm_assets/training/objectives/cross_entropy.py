"""Supervised training: the mean loss of a step's targets."""

from functools import partial

import torch

from lm_assets.data.dataset.index import Examples
from lm_assets.evaluation.intervals import perplexity
from lm_assets.models.batching.batches import count_targets
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.example_losses import ExampleLosses
from lm_assets.training.objectives.objective import Objective, validation_batches
from lm_assets.training.step import Figures, Step


class CrossEntropy(Objective):
    dropout = True

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        read = [examples[index] for index in indices]
        segments = [segment for example in read for segment in example]
        return Step.of(network, segments, example_losses=ExampleLosses(network, [*map(len, read)]))

    @torch.no_grad()
    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        network.model.eval()
        loss, targets = network.accumulator(), 0
        for indices in validation_batches(network, examples, log):
            segments = [segment for index in indices for segment in examples[index]]
            batches = network.micro_batches(segments, streams=True)
            for losses in network.streams.run(partial(chunked_loss, network), batches):
                loss += losses.total
            targets += count_targets(segments)
        network.group.all_reduce([loss])
        return float(loss) / targets, {}

    def implied(self, loss: float) -> Figures:
        return {"perplexity": perplexity(loss)}
