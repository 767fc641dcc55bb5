"""Learning from pairs and thumbs. A row stays in one micro-batch, and its loss is a share of the step's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from lm_assets.data.dataset.index import Examples, Segment
from lm_assets.data.dataset.remote_examples import in_batches, read_ahead
from lm_assets.data.tokenizing.sides import Side
from lm_assets.models.batching.batches import MicroBatch, count_targets
from lm_assets.models.batching.uploading import upload
from lm_assets.models.losses.cross_entropy import weighted_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.recipe import schema
from lm_assets.training.example_losses import ExampleLosses
from lm_assets.training.objectives.objective import ROWS_AT_ONCE, Objective, validation_batches
from lm_assets.training.objectives.preference_losses import LOSSES, Answers
from lm_assets.training.objectives.reference import ReferenceScores
from lm_assets.training.step import Figures, Step, StepLoss

_SIDES = (Side.CHOSEN, Side.REJECTED)
# Rewards this close differ by rounding alone, as before the first step. A tie is half right.
_TIE = 1e-5


@dataclass
class Totals:
    """Counts over all the rows that a mean is taken over."""

    chosen: int = 0
    rejected: int = 0
    chosen_tokens: int = 0
    reference_point: float = 0.0


class Preference(Objective):
    supervised = False
    """Whether the loss also has the cross-entropy of each chosen sequence, with its prompt."""

    def __init__(self, settings: schema.Objective, reference: ReferenceScores | None) -> None:
        self.settings, self.reference = settings, reference

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        totals = self._totals(network, examples, _in_parts(network, indices))
        loss = Comparison(self, [examples[index] for index in indices], totals)
        loss.example_losses = ExampleLosses(network, [1] * len(indices))
        return Step.of(network, loss.scored, loss, loss.example_losses)

    @torch.no_grad()
    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        network.model.eval()
        every = range(len(examples))
        parts = read_ahead(examples, _in_parts(network, every), network.group, neighbours=self.neighbours)
        totals = self._totals(network, examples, parts)
        sums = network.accumulator(Comparison.size)
        for indices in validation_batches(network, examples, log):
            loss = Comparison(self, [examples[index] for index in indices], totals)
            batches = network.micro_batches(loss.scored, streams=True)
            sums += sum(network.streams.run(partial(loss.sums, network, scale=None), batches))
        network.group.all_reduce([sums])
        return float(sums[0]), loss.figures(sums.tolist())

    def reference_ratios(self, network: Network, examples: Examples, indices: Sequence[int]) -> list[float]:
        """The log-ratios whose mean is the reference point, for an objective that has one."""
        return []

    def _totals(self, network: Network, examples: Examples, parts: Iterator[Sequence[int]]) -> Totals:
        totals, ratios = Totals(), []
        for part in parts:
            for index in part:
                chosen, rejected = _by_side(examples[index])
                totals.chosen += bool(chosen)
                totals.rejected += bool(rejected)
                totals.chosen_tokens += sum(int(segment.is_text[1:].sum()) for segment in chosen)
            ratios += self.reference_ratios(network, examples, part)
        totals.reference_point = max(float(np.mean(ratios or 0)), 0.0)
        return totals


class Orpo(Preference):
    supervised = True


class Comparison(StepLoss):
    size = 4
    """`sums` gives the loss, each side's rewards, and how many rows are ranked correctly."""
    thread_safe = True
    example_losses: ExampleLosses | None = None

    def __init__(self, objective: Preference, rows: list[list[Segment]], totals: Totals) -> None:
        self.settings, self.rows, self.totals = objective.settings, rows, totals
        sides, reference = [*map(_by_side, rows)], objective.reference
        self.lengths = np.array([[*map(count_targets, both)] for both in sides])
        self.reference = np.array(
            [[reference.total(side) if reference else 0 for side in both] for both in sides]
        )
        self.supervised, self.unpaired = objective.supervised, self.settings.rows == "thumbs"
        self.count = totals.chosen + totals.rejected if self.unpaired else totals.chosen
        self.scored = [[*map(_with_prompt, row)] for row in rows] if self.supervised else rows
        """The rows, with every token whose log-probability is needed as a target."""

    def sums(self, network: Network, batch: MicroBatch, scale: float | None) -> torch.Tensor:
        return weighted_loss(network, batch, partial(self._sums, batch), scale)

    def figures(self, sums: list[float]) -> Figures:
        counts = self.totals.chosen, self.totals.rejected
        sides = zip(("chosen", "rejected"), sums[1:3], counts, strict=True)
        figures = {f"{side}_reward": total / count for side, total, count in sides if count}
        if len(figures) == 2:
            figures["margin"] = figures["chosen_reward"] - figures["rejected_reward"]
        figures["accuracy"] = sums[3] / self.count
        return figures | ({"reference_point": self.totals.reference_point} if self.unpaired else {})

    def _sums(self, batch: MicroBatch, targets: torch.Tensor) -> torch.Tensor:
        if not batch.rows:
            return targets.new_zeros(self.size)
        supervised = nothing = targets.new_zeros(())
        policy = {(row, side): nothing for row in batch.rows for side in _SIDES}
        for (row, place), scores in zip(batch.sequences, targets.split(batch.target_counts), strict=True):
            segment = self.rows[row][place]
            if self.supervised and segment.side == Side.CHOSEN:
                supervised = supervised - scores.sum() / self.totals.chosen_tokens
                scores = scores * upload(segment.mask[1:][segment.is_text[1:]], scores.device, scores.dtype)
            policy[row, segment.side] = policy[row, segment.side] + scores.sum()
        reference, lengths = (
            upload(table[batch.rows], targets.device, targets.dtype)
            for table in (self.reference, self.lengths)
        )
        sums = torch.stack([*policy.values()]).view(-1, 2)
        answers = Answers(sums, reference, lengths, self.totals.reference_point)
        losses, rewards = LOSSES[self.settings.type](self.settings, self.settings.beta or 0, answers)
        if self.example_losses:
            self.example_losses.set_rows(batch, losses.detach().reshape(len(sums), -1).sum(1))
        chosen, rejected = rewards.detach().unbind(1)
        leads = torch.stack([chosen, -rejected], 1) if self.unpaired else chosen - rejected
        counted = lengths > 0 if self.unpaired else 1
        right = ((1 + leads.sign() * (leads.abs() > _TIE)) / 2 * counted).sum()
        loss = losses.sum() / self.count + supervised
        return torch.stack([loss, chosen.sum(), rejected.sum(), right])


def _in_parts(network: Network, indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return in_batches(indices, ROWS_AT_ONCE * network.group.world_size)


def _by_side(row: list[Segment]) -> list[list[Segment]]:
    return [[segment for segment in row if segment.side == side] for side in _SIDES]


def _with_prompt(segment: Segment) -> Segment:
    return replace(segment, mask=segment.is_text) if segment.side == Side.CHOSEN else segment
