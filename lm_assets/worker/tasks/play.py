"""Has a stored model play rows in an environment: for an evaluation, or as a teacher."""

import json
from contextlib import closing
from itertools import count
from typing import Any

from lm_assets.agents.players import Agent, Limits
from lm_assets.agents.tools.environment import Environment
from lm_assets.agents.trajectory import Attempt, Trajectory
from lm_assets.agents.transcript import TurnFormat
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import TRAJECTORIES, Job, PlayTask
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.playing import create_scorer, open_environment
from lm_assets.worker.tasks.samplers import context_of, stored_model_sampler

_SAVED_AT_ONCE = 16


def run(job: Job[PlayTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    """Trajectories are kept as they end, so neither a stop nor a new reward has them played again."""
    task, tokenizer = job.task, job.load_tokenizer()
    kept = PredictionCache(task.run.path, task.run.url, "trajectories")
    keys = [_key(task, attempt) for attempt in task.attempts]
    waiting = {
        key: attempt for key, attempt in zip(keys, task.attempts, strict=True) if key not in kept.known
    }
    environment, turns = open_environment(task.agent, task.scoring, tokenizer, task.images, log)
    with environment:
        if waiting:
            _play(job, group, tokenizer, environment, turns, waiting, kept, log)
    trajectories = [
        Trajectory.from_json(attempt.row, kept.known[key])
        for key, attempt in zip(keys, task.attempts, strict=True)
    ]
    if task.scoring:
        create_scorer(job, task.scoring, task.run, group, log).score(trajectories)
    played = {"tools": environment.definitions, "trajectories": [one.to_json() for one in trajectories]}
    (job.output / TRAJECTORIES).write_text(json.dumps(played))
    return {"examples": len(keys), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


def _key(task: PlayTask, attempt: Attempt) -> str:
    limits = [task.max_new_tokens, task.temperature]
    return hash_value([task.form, task.agent.identity, limits, attempt.row.messages, *attempt[1:]])


def _play(
    job: Job[PlayTask],
    group: ProcessGroup,
    tokenizer: Any,
    environment: Environment,
    turns: TurnFormat,
    waiting: dict[str, Attempt],
    kept: PredictionCache,
    log: Log,
) -> None:
    task, keys, unsaved = job.task, list(waiting), dict[str, Any]()
    limits = Limits(task.max_new_tokens, context_of(job.base), task.temperature)
    progress, ended = Progress(log, "Playing", len(keys)), count(1)

    def keep(place: int, trajectory: Trajectory) -> None:
        trajectory.segments, trajectory.logprobs = [], []
        unsaved[keys[place]] = trajectory.to_json()
        if (done := next(ended)) % _SAVED_AT_ONCE == 0 or done == len(keys):
            kept.add(unsaved)
            unsaved.clear()
            progress.update(done)

    sampler = stored_model_sampler(
        job, group, tokenizer, task.trained, task.images, task.sampler, log, limits.max_length, True
    )
    with closing(sampler):
        Agent(sampler, environment, turns, limits).play(list(waiting.values()), keep)
