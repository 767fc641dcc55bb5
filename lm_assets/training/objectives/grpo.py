"""GRPO: each prompt gets a group of sampled answers, and those above the group's mean are made likelier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Examples, Prompt, Segment
from lm_assets.data.dataset.order import Budget
from lm_assets.evaluation.references import callable_tools, reference_of, tools_of
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.models.batching.batches import MicroBatch, count_targets
from lm_assets.models.batching.uploading import upload
from lm_assets.models.losses.cross_entropy import weighted_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.objective import (
    Objective,
    Splits,
    fetched_rows,
    rows_to_check,
    validation_batches,
)
from lm_assets.training.rollouts.sample_log import Sample, SampleLog
from lm_assets.training.rollouts.sampler import PROMPTS_AT_ONCE, VALIDATION, Rollout, Sampler
from lm_assets.training.starting_weights import StartingWeights
from lm_assets.training.step import Figures, Step, StepLoss


class Grpo(Objective):
    prefetches = False

    def __init__(
        self, sampler: Sampler, rewards: Sequence[Reward], tokenizer: Any, samples: SampleLog
    ) -> None:
        self.sampler, self.settings, self.rewards = sampler, sampler.settings, rewards
        self.reader, self.sample_log = ReplyReader(tokenizer), samples
        self.weights = np.array(self.settings.reward_weights or [1.0] * len(rewards))
        self.start: StartingWeights | None = None

    def check_data(self, network: Network, budget: Budget, splits: Splits, log: Log) -> None:
        examples, held_out = splits
        training_rows = np.sort(rows_to_check(examples, budget)).tolist()
        for split, rows in ((examples, training_rows), (held_out, range(len(held_out)))):
            for prompt in map(split.prompt, fetched_rows(network, split, rows)):
                for reward in self.rewards:
                    reward.check(prompt)

    def begin(self, network: Network) -> None:
        self.start = StartingWeights(network.model) if self.settings.beta else None

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        settings, rollouts = self.settings, self._sample(number, examples, indices)
        totals = self._totals(rollouts)
        advantages = totals - totals.mean(1, keepdims=True)
        if settings.scale_rewards:
            advantages /= totals.std(1, ddof=1, keepdims=True) + 1e-4
        advantages[_all_equal(totals)] = 0
        if network.group.is_main:
            samples = map(partial(self._log_entry, number), rollouts, totals.flat, advantages.flat)
            self.sample_log.add(number, list(samples))

        sampled = [rollout.segment for rollout in rollouts]
        informative = np.flatnonzero(np.repeat(~_all_equal(totals) | bool(self.start), settings.generations))
        segments = [sampled[at] for at in informative]
        answer_tokens = count_targets(sampled)
        divisor = answer_tokens if settings.normalize == "tokens" else len(sampled) * settings.max_new_tokens
        loss = PolicyLoss(
            advantages.ravel()[informative],
            self._reference(network, segments),
            settings.beta or 0,
            settings.temperature,
            divisor,
            answer_tokens,
            self._figures(rollouts),
        )
        return replace(Step.of(network, segments, loss), tokens=sum(len(segment.ids) for segment in sampled))

    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        """The policy loss is near 0 for any model, so minus the reward stands in for it."""
        batches = validation_batches(network, examples, log, PROMPTS_AT_ONCE)
        rollouts = [rollout for rows in batches for rollout in self._sample(VALIDATION, examples, rows)]
        figures = self._figures(rollouts)
        return -figures["reward"], figures

    def save(self, output: Path, steps: int) -> None:
        self.sample_log.save(output, steps)

    def _sample(self, step: int, examples: Examples, indices: Sequence[int]) -> list[Rollout]:
        def score(prompt: Prompt, tokens: list[int], stopped: bool) -> list[float]:
            reply = self._reply(prompt, tokens, stopped)
            return [reward(prompt, reply) for reward in self.rewards]

        return self.sampler.sample(step, examples, indices, self.settings.generations, score)

    def _reply(self, prompt: Prompt, tokens: list[int], stopped: bool) -> Parts:
        tools = callable_tools(tools_of(prompt.fields), reference_of(prompt.reference, prompt.fields))
        return self.reader.read(tokens, self.reader.opens_thought(prompt.ids), tools, not stopped)

    def _totals(self, rollouts: list[Rollout]) -> np.ndarray:
        """Each answer's weighted sum of rewards, with a row for each group."""
        each = np.array([rollout.rewards for rollout in rollouts])
        return (each * self.weights).sum(1).reshape(-1, self.settings.generations)

    def _figures(self, rollouts: list[Rollout]) -> Figures:
        totals = self._totals(rollouts)
        values: dict[str, Any] = {"reward": totals}
        for at, reward in enumerate(self.rewards if self.rewards[1:] else ()):
            values[f"reward/{reward.name}"] = [rollout.rewards[at] for rollout in rollouts]
        values["answer_tokens"] = [len(rollout.tokens) for rollout in rollouts]
        values["cut_off"] = [not rollout.stopped for rollout in rollouts]
        values["equal_groups"] = _all_equal(totals)
        return {name: float(np.mean(series)) for name, series in values.items()}

    def _log_entry(self, step: int, rollout: Rollout, reward: float, advantage: float) -> Sample:
        prompt, written = rollout.prompt, rollout.tokens[:-1] if rollout.stopped else rollout.tokens
        reply = self._reply(prompt, written, rollout.stopped)
        return {
            "step": step,
            "source": prompt.source,
            "row": prompt.row,
            "answer": reply.content,
            **reply.besides_content(),
            "answer_ids": rollout.tokens,
            "cut_off": not rollout.stopped,
            "reward": float(reward),
            "rewards": {each.name: value for each, value in zip(self.rewards, rollout.rewards, strict=True)},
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


@dataclass
class PolicyLoss(StepLoss):
    advantages: np.ndarray
    reference: Sequence[torch.Tensor]
    beta: float
    temperature: float
    divisor: int
    answer_tokens: int
    sampled: Figures

    size = 2
    """`sums` gives the loss, and the KL."""
    thread_safe = True

    def sums(self, network: Network, batch: MicroBatch, scale: float | None) -> torch.Tensor:
        return weighted_loss(network, batch, partial(self._sums, batch), scale, self.temperature)

    def figures(self, sums: list[float]) -> Figures:
        return self.sampled | ({"kl": sums[1] / self.answer_tokens} if self.beta else {})

    def _sums(self, batch: MicroBatch, scores: torch.Tensor) -> torch.Tensor:
        if not batch.rows:
            return scores.new_zeros(self.size)
        by_target = np.repeat(self.advantages[batch.rows], batch.target_counts)
        advantages = upload(by_target, scores.device, scores.dtype)
        # The weights are those that sampled, so the ratio is 1, is never clipped, and has only its gradient.
        ratio, kl = (scores - scores.detach()).exp(), torch.zeros_like(scores)
        if self.beta:
            gap = torch.cat([self.reference[row] for row in batch.rows]) - scores
            kl = gap.exp() - gap - 1
        return torch.stack([(ratio * (self.beta * kl - advantages)).sum() / self.divisor, kl.sum()])


def _all_equal(totals: np.ndarray) -> np.ndarray:
    return (totals == totals[:, :1]).all(1)
