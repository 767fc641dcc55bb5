"""GRPO: each row gets a group of rollouts, and those above the group's mean are made likelier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm_assets.agents.trajectory import Ending, Trajectory
from lm_assets.data.dataset.index import Examples, Segment
from lm_assets.data.dataset.order import Budget
from lm_assets.models.batching.batches import MicroBatch, count_targets
from lm_assets.models.batching.uploading import upload
from lm_assets.models.losses.cross_entropy import weighted_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.recipe.schema.objective import JUDGE
from lm_assets.training.objectives.objective import (
    Objective,
    Splits,
    fetched_rows,
    rows_to_check,
    validation_batches,
)
from lm_assets.training.rollouts.collector import PROMPTS_AT_ONCE, VALIDATION, Collector
from lm_assets.training.rollouts.sample_log import Sample, SampleLog
from lm_assets.training.starting_weights import StartingWeights
from lm_assets.training.step import Figures, Step, StepLoss

MOST_IMPORTANCE = 3.0
"""The ratio of a token's probability here to its probability in another engine is truncated at this."""


class Scores:
    """The rewards of some groups of rollouts. Each array has a row for each group."""

    def __init__(self, collector: Collector, trajectories: list[Trajectory], size: int) -> None:
        groups = [
            collector.scorer.totals(trajectories[at : at + size]) for at in range(0, len(trajectories), size)
        ]
        self.totals = np.stack([totals for totals, _ in groups])
        self.by_name = {name: np.stack([each[name] for _, each in groups]) for name in groups[0][1]}
        self.all_equal = (self.totals == self.totals[:, :1]).all(1)

    def advantages(self, scaled: bool) -> np.ndarray:
        advantages = self.totals - self.totals.mean(1, keepdims=True)
        if scaled:
            advantages /= self.totals.std(1, ddof=1, keepdims=True) + 1e-4
        advantages[self.all_equal] = 0
        return advantages


class Grpo(Objective):
    prefetches = False

    def __init__(self, collector: Collector, samples: SampleLog) -> None:
        self.collector, self.settings, self.sample_log = collector, collector.scorer.settings, samples
        self.start: StartingWeights | None = None
        self._replaying = True

    def check_data(self, network: Network, budget: Budget, splits: Splits, log: Log) -> None:
        examples, held_out = splits
        training_rows = np.sort(rows_to_check(examples, budget)).tolist()
        for split, rows in ((examples, training_rows), (held_out, range(len(held_out)))):
            for prompt in map(split.prompt, fetched_rows(network, split, rows)):
                self.collector.scorer.check(prompt)
                self.collector.player.check(prompt)

    def begin(self, network: Network) -> None:
        self.start = StartingWeights(network.model) if self.settings.beta else None

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        settings, stored = self.settings, self._stored(network, number, examples, indices)
        trajectories = stored or self.collector.collect(number, examples, indices, settings.generations)
        scores = Scores(self.collector, trajectories, settings.generations)
        advantages = scores.advantages(settings.scale_rewards).ravel()
        if network.group.is_main and not stored:
            samples = [
                self._sample(number, at, one, scores, advantages[at]) for at, one in enumerate(trajectories)
            ]
            self.sample_log.add(number, samples, [trajectory.to_json() for trajectory in trajectories])

        informative = np.flatnonzero(np.repeat(~scores.all_equal | bool(self.start), settings.generations))
        trained = [trajectories[at] for at in informative]
        segments = [segment for trajectory in trained for segment in trajectory.segments]
        sampled = [segment for trajectory in trajectories for segment in trajectory.segments]
        answer_tokens = count_targets(sampled)
        loss = PolicyLoss(
            np.repeat(advantages[informative], [len(trajectory.segments) for trajectory in trained]),
            self._reference(network, segments),
            [] if self.collector.player.sampler.is_exact else _sampler_logprobs(trained),
            settings.beta or 0,
            settings.temperature,
            answer_tokens if settings.normalize == "tokens" else len(trajectories) * settings.max_new_tokens,
            answer_tokens,
            self._figures(trajectories, scores),
        )
        return replace(Step.of(network, segments, loss), tokens=sum(len(segment.ids) for segment in sampled))

    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        """The policy loss is near 0 for any model, so minus the reward stands in for it."""
        size, trajectories = self.settings.generations, []
        for rows in validation_batches(network, examples, log, PROMPTS_AT_ONCE):
            trajectories += self.collector.collect(VALIDATION, examples, rows, size)
        figures = self._figures(trajectories, Scores(self.collector, trajectories, size))
        return -figures["reward"], figures

    def save(self, output: Path, steps: int) -> None:
        self.sample_log.save(output, steps)

    def close(self) -> None:
        self.collector.player.close()

    def _stored(
        self, network: Network, step: int, examples: Examples, indices: list[int]
    ) -> list[Trajectory]:
        """The rollouts that a stopped run made for this step. Tools and judges may not repeat themselves."""
        if not self._replaying:
            return []
        group, size = network.group, self.settings.generations
        stored = group.all_gather(self.sample_log.trajectories(step) if group.is_main else None)[0]
        if len(stored) != size * len(indices):
            if group.is_main:  # Any later steps came from weights that this run may not reach again.
                self.sample_log.remove_after(step)
            self._replaying = False
            return []
        rows = list(map(examples.prompt, indices))
        return [Trajectory.from_json(rows[at // size], values) for at, values in enumerate(stored)]

    def _figures(self, trajectories: list[Trajectory], scores: Scores) -> Figures:
        values: dict[str, Any] = {"reward": scores.totals}
        if len(scores.by_name) > 1:
            values |= {f"reward/{name}": each for name, each in scores.by_name.items()}
        values["answer_tokens"] = [count_targets(trajectory.segments) for trajectory in trajectories]
        values["cut_off"] = [trajectory.ending == Ending.CUT_OFF for trajectory in trajectories]
        values["equal_groups"] = scores.all_equal
        if JUDGE in scores.by_name:
            values["ungraded"] = [trajectory.rewards[JUDGE] is None for trajectory in trajectories]
        if self.settings.has_tools:
            counts = [trajectory.counts for trajectory in trajectories]
            values |= {name: [each[name] for each in counts] for name in counts[0]}
            values |= {f"ending/{end}": [one.ending == end for one in trajectories] for end in Ending}
        return {name: float(np.mean(series)) for name, series in values.items()}

    def _sample(
        self, step: int, place: int, trajectory: Trajectory, scores: Scores, advantage: float
    ) -> Sample:
        """It goes into the model's folder, so it has what the model wrote, and no row's or tool's text."""
        reply, played = trajectory.reply, trajectory.messages[trajectory.prompt_length :]
        turns = [turn for turn in played if turn["role"] == "assistant"]
        return {
            "step": step,
            "source": trajectory.row.source,
            "row": trajectory.row.row,
            "answer": reply.content,
            **reply.besides_content(),
            **({"turns": turns, "ending": trajectory.ending} if self.settings.has_tools else {}),
            "answer_ids": trajectory.sampled_ids,
            "cut_off": reply.cut_off,
            "reward": float(scores.totals.flat[place]),
            "rewards": {name: float(each.flat[place]) for name, each in scores.by_name.items()},
            "advantage": float(advantage),
        }

    @torch.no_grad()
    def _reference(self, network: Network, segments: list[Segment]) -> Sequence[torch.Tensor]:
        """The starting model's log-probability of each segment's targets, where the loss needs it."""
        if not self.start:
            return ()
        counts = [count_targets([segment]) for segment in segments]
        flat = network.accumulator(sum(counts))
        by_segment = flat.split(counts)
        network.model.eval()
        with self.start.in_place():
            for batch in network.micro_batches(segments):
                scores = weighted_loss(network, batch, torch.clone, None, self.settings.temperature)
                for row, row_scores in zip(batch.rows, scores.split(batch.target_counts), strict=False):
                    by_segment[row].copy_(row_scores)
        network.group.all_reduce([flat])
        return by_segment


def _sampler_logprobs(trajectories: list[Trajectory]) -> list[np.ndarray]:
    """The log-probabilities that each segment's targets were sampled with."""
    by_segment = []
    for trajectory in trajectories:
        ends = np.cumsum([count_targets([segment]) for segment in trajectory.segments])
        by_segment += np.split(np.array(trajectory.logprobs), ends[:-1])
    return by_segment


@dataclass
class PolicyLoss(StepLoss):
    advantages: np.ndarray
    reference: Sequence[torch.Tensor]
    sampler_logprobs: Sequence[np.ndarray]
    """These three have an entry for each segment. The last is empty unless another engine sampled."""
    beta: float
    temperature: float
    divisor: int
    answer_tokens: int
    sampled: Figures

    size = 3
    """`sums` gives the loss, the KL, and how far the sampler's log-probabilities are from the trainer's."""
    thread_safe = True

    def sums(self, network: Network, batch: MicroBatch, scale: float | None) -> torch.Tensor:
        return weighted_loss(network, batch, partial(self._sums, batch), scale, self.temperature)

    def figures(self, sums: list[float]) -> Figures:
        figures = self.sampled | ({"kl": sums[1] / self.answer_tokens} if self.beta else {})
        if tokens := sum(map(len, self.sampler_logprobs)):
            figures["sampler_gap"] = sums[2] / tokens
        return figures

    def _sums(self, batch: MicroBatch, scores: torch.Tensor) -> torch.Tensor:
        if not batch.rows:
            return scores.new_zeros(self.size)
        by_target = np.repeat(self.advantages[batch.rows], batch.target_counts)
        advantages = upload(by_target, scores.device, scores.dtype)
        # The weights are those that sampled, so the ratio is 1, is never clipped, and has only its gradient.
        ratio, kl, mismatch = (scores - scores.detach()).exp(), torch.zeros_like(scores), scores.new_zeros(1)
        if self.beta:
            gap = torch.cat([self.reference[row] for row in batch.rows]) - scores
            kl = gap.exp() - gap - 1
        if self.sampler_logprobs:
            theirs = np.concatenate([self.sampler_logprobs[row] for row in batch.rows])
            mismatch = scores.detach() - upload(theirs, scores.device, scores.dtype)
            advantages = advantages * mismatch.exp().clamp(max=MOST_IMPORTANCE)
        loss = (ratio * (self.beta * kl - advantages)).sum() / self.divisor
        return torch.stack([loss, kl.sum(), mismatch.abs().sum()])
