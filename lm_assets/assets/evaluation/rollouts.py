"""One model's rollouts for `metric: environment`, as its predictions."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_assets.agents.scoring import Scorer
from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.trajectory import Attempt, Trajectory
from lm_assets.assets.evaluation.stored_evaluation import json_lines
from lm_assets.assets.model.rollout_inputs import local_judge, reward_inputs, without_places
from lm_assets.data.dataset.index import Prompt
from lm_assets.data.records.prompts import with_image_markers
from lm_assets.engine.node import Nodes, Work
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Evaluation
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, TRAJECTORIES, PlayTask, PredictTask, Scoring
from lm_assets.worker.metrics import PredictMetrics

_NEW_TOKENS = 1024
_SCORING_KEYS = ("rewards", "reward_weights", "criteria", "judge_max_tokens")


@dataclass
class EvaluationRollouts:
    """An entry that names no environment plays the objective's, and is scored by the objective's rewards."""

    graph: Nodes
    entry: Evaluation

    @cached_property
    def agent(self) -> AgentSpec:
        resolved, entry = self.graph.resolved, self.entry
        if agent := resolved.agent_of(entry, "evaluation"):
            return agent
        assert resolved.agent
        limits = {key: value for key, value in entry.agent_keys.items() if value != getattr(AgentKeys, key)}
        return replace(resolved.agent, **limits)

    @property
    def max_new_tokens(self) -> int:
        objective = self.graph.resolved.recipe.objective
        return self.entry.max_new_tokens or (
            _NEW_TOKENS if self.entry.environment else objective.max_new_tokens
        )

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """What the rollouts and their scores depend on, besides the model and the rows."""
        played = {"agent": self.agent.identity, "max_new_tokens": self.max_new_tokens}
        if self.entry.environment:
            return played
        objective = without_places(self.graph.resolved.recipe.objective)
        return played | reward_inputs(self.graph) | settings_of("objective", objective, _SCORING_KEYS)

    def play(self, asking: PredictTask, base: Path, work: Work) -> PredictMetrics:
        """Has the model that would answer these questions play them, and writes a prediction for each."""
        resolved, scoring = self.graph.resolved, self._scoring(work)
        attempts = tuple(
            Attempt.outside_training(_row(one)) for one in json_lines(asking.questions / QUESTIONS)
        )
        task = PlayTask(
            asking.trained,
            self.agent,
            attempts,
            self.max_new_tokens,
            temperature=0.0,
            run=asking.run,
            form=asking.form,
            scoring=scoring,
            images=asking.images,
            sampler=asking.sampler,
        )
        metrics = resolved.backend.run(resolved.job(task, work.folder, base), work.log)
        _write_predictions(attempts, Scorer(scoring.objective), work.folder)
        return metrics

    def _scoring(self, work: Work) -> Scoring:
        if self.entry.environment:
            return Scoring()
        resolved, judge = self.graph.resolved, local_judge(self.inputs)
        weights = work.result(judge).path if judge else None
        return Scoring(resolved.recipe.objective, tuple(resolved.rewards), weights)


def _write_predictions(attempts: tuple[Attempt, ...], scorer: Scorer, folder: Path) -> None:
    """They take the place of the job's trajectories."""
    played = json.loads((folder / TRAJECTORIES).read_bytes())["trajectories"]
    trajectories = [Trajectory.from_json(at.row, one) for at, one in zip(attempts, played, strict=True)]
    totals, by_name = scorer.totals(trajectories)
    with (folder / PREDICTIONS).open("w") as out:
        for place, trajectory in enumerate(trajectories):
            parts = {name.rpartition(":")[2]: float(each[place]) for name, each in by_name.items()}
            out.write(json.dumps(_prediction(trajectory, float(totals[place]), parts)) + "\n")
    (folder / TRAJECTORIES).unlink()


def _row(question: dict[str, Any]) -> Prompt:
    about = (question[key] for key in ("reference", "fields", "source", "row"))
    return Prompt([], question["asks"]["messages"], *about)


def _prediction(trajectory: Trajectory, reward: float, parts: dict[str, float]) -> dict[str, Any]:
    reply = trajectory.reply
    named = {f"reward/{name}": value for name, value in parts.items() if len(parts) > 1}
    return {
        "text": reply.content,
        "content": reply.content,
        **reply.besides_content(),
        "cut_off": reply.cut_off,
        "messages": with_image_markers(trajectory.messages),
        "ending": trajectory.ending,
        "score": reward,
        "scores": {"reward": reward, **named, **trajectory.counts},
    }
