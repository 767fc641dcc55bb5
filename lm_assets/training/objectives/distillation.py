"""Learning a teacher's distributions, at the data's targets or at the student's own samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lm_assets.data.dataset.index import Examples, Segment
from lm_assets.models.batching.batches import MicroBatch, count_targets
from lm_assets.models.losses.divergence import chunked_divergence
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.recipe import schema
from lm_assets.training.objectives.objective import Objective, validation_batches
from lm_assets.training.rollouts.collector import PROMPTS_AT_ONCE, VALIDATION, Collector
from lm_assets.training.step import Figures, Step, StepLoss


class Distillation(Objective):
    def __init__(self, collector: Collector, teacher: Network) -> None:
        self.collector, self.settings, self.teacher = collector, collector.scorer.settings, teacher
        self.prefetches = not self.settings.on_policy

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        segments = self._segments(number, examples, indices)
        loss = Divergence(self.teacher, self.settings, segments, max(count_targets(segments), 1))
        return Step.of(network, segments, loss)

    @torch.no_grad()
    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        network.model.eval()
        total, targets = network.accumulator(1), 0
        for indices in validation_batches(network, examples, log, PROMPTS_AT_ONCE):
            segments = self._segments(VALIDATION, examples, indices)
            for batch in network.micro_batches(segments):
                total += Divergence(self.teacher, self.settings, segments, 1).sums(network, batch, None)
            targets += count_targets(segments)
        network.group.all_reduce([total])
        return float(total) / targets, {}

    def _segments(self, step: int, examples: Examples, indices: Sequence[int]) -> list[Segment]:
        if self.settings.on_policy:
            return [rollout.segments[0] for rollout in self.collector.collect(step, examples, indices, 1)]
        return [segment for index in indices for segment in examples[index]]


@dataclass
class Divergence(StepLoss):
    teacher: Network
    settings: schema.Objective
    segments: list[Segment]
    targets: int

    def sums(self, network: Network, batch: MicroBatch, scale: float | None) -> torch.Tensor:
        segments, share = [self.segments[row] for row in batch.rows], scale and scale / self.targets
        beta, temperature = self.settings.beta or 0, self.settings.temperature
        total = chunked_divergence(network, batch, self.teacher, segments, beta, temperature, share)
        return total[None] / self.targets
