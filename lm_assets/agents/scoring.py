"""Gives finished rollouts their rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_assets.agents.trajectory import Trajectory
from lm_assets.data.dataset.index import Prompt
from lm_assets.errors import UserError
from lm_assets.evaluation.judging import grading
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.recipe.schema.objective import JUDGE, Objective

Ask = Callable[[list[ChatRequest]], list[ChatReply]]

_LEAST_TO_BLAME_THE_JUDGE = 8


@dataclass(frozen=True)
class Scorer:
    """The rewards of an objective, and the environment's own, whose weight is 1."""

    settings: Objective
    rewards: Sequence[Reward] = ()
    """Those of `settings.rewards` that are rules or functions."""
    judge: Ask | None = None

    def check(self, row: Prompt) -> None:
        for reward in self.rewards:
            reward.check(row)

    def score(self, trajectories: list[Trajectory]) -> None:
        for trajectory in trajectories:
            seen = replace(trajectory.row, messages=trajectory.before_reply)
            trajectory.rewards |= {reward.name: reward(seen, trajectory.reply) for reward in self.rewards}
        if self.judge and trajectories:
            self._grade(self.judge, trajectories)

    def totals(self, group: Sequence[Trajectory]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each rollout's weighted sum of rewards, and each reward before its weight.

        A reward that is missing counts as the lowest in the group, or as 0 if that is lower. So a rollout
        gains nothing by crashing its environment, or by confusing the judge.
        """
        weights = dict(zip(self.settings.rewards, self.settings.reward_weights, strict=False))
        each = {}
        for name in dict.fromkeys([*self.settings.rewards, *group[0].rewards]):
            values = np.array([trajectory.rewards[name] for trajectory in group], float)
            each[name] = np.nan_to_num(values, nan=np.nanmin([0, *values]))
        weighted = np.stack([values * weights.get(name, 1.0) for name, values in each.items()], 1)
        return weighted.sum(1), each

    def _grade(self, judge: Ask, trajectories: list[Trajectory]) -> None:
        criteria, limit = self.settings.criteria, self.settings.judge_max_tokens
        forms = [grading(one.messages, one.row.reference, criteria) for one in trajectories]
        replies = judge(
            [ChatRequest([{"role": "user", "content": form.prompt}], None, limit) for form in forms]
        )
        grades = [form.grade(reply.text) for form, reply in zip(forms, replies, strict=True)]
        if grades.count(None) == len(grades) >= _LEAST_TO_BLAME_THE_JUDGE:
            said = replies[0].text[-200:] or replies[0].text_or_fault
            raise UserError(
                f"objective.judge: gave no readable grade for {len(grades):,} rollouts. For "
                f"{trajectories[0].row.where}, it replied {said!r}. Use a judge that follows instructions, "
                "or raise `judge_max_tokens` if it was cut off."
            )
        for trajectory, grade in zip(trajectories, grades, strict=True):
            trajectory.rewards[JUDGE] = grade
