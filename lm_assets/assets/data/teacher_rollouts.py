"""Has a teacher play a source's rows in an environment."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lm_assets.agents.episode import MOST_AT_ONCE, Episode
from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools.environment import Environment
from lm_assets.agents.trajectory import Attempt, Ending, Trajectory
from lm_assets.assets.base.answering_model import AnsweringModel
from lm_assets.data.images.processor import ImageSetup
from lm_assets.engine.node import Node, Work
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.reply_form import Parts
from lm_assets.recipe.schema.answers import Answers
from lm_assets.worker.job import TRAJECTORIES, JobImages, PlayTask, Scoring

Ask = Callable[[list[ChatRequest]], list[ChatReply]]


class Played(NamedTuple):
    tools: list[Any]
    trajectories: list[Trajectory]


def play_teacher(
    teacher: AnsweringModel,
    agent: AgentSpec,
    options: Answers,
    attempts: list[Attempt],
    rows: Node,
    work: Work,
) -> Played:
    """The result of `rows` holds any images. Without `answers.reward`, the environment must give a reward."""
    if not teacher.weights:
        with Environment(agent, work.log) as environment:
            if agent.environment and not options.reward:
                environment.require_reward(", or name one in `answers.reward`")
            episodes = [Episode(environment, attempt) for attempt in attempts]
            for start in range(0, len(episodes), MOST_AT_ONCE):
                batch = episodes[start : start + MOST_AT_ONCE]
                _in_rounds(batch, options, lambda requests: teacher.answer(requests, work, rows))
            return Played(environment.definitions, [episode.trajectory for episode in episodes])
    resolved, folder = teacher.graph.resolved, work.result(teacher.weights).path
    task = PlayTask(
        None,
        agent,
        tuple(attempts),
        options.max_new_tokens,
        options.sampling_temperature,
        teacher.kept_in,
        resolved.precision,
        Scoring() if agent.environment and not options.reward else None,
        JobImages(ImageSetup.read("", folder), [work.result(rows).path], []) if teacher.with_images else None,
        teacher.sampler,
    )
    with TemporaryDirectory(dir=work.folder) as scratch:
        teacher.run(task, replace(work, folder=Path(scratch)))
        played = json.loads((Path(scratch) / TRAJECTORIES).read_bytes())
    pairs = zip(attempts, played["trajectories"], strict=True)
    return Played(played["tools"], [Trajectory.from_json(attempt.row, values) for attempt, values in pairs])


def _in_rounds(episodes: list[Episode], options: Answers, ask: Ask) -> None:
    """A server is asked for one turn of every episode at a time, and keeps each reply by its conversation."""

    def request(episode: Episode) -> ChatRequest:
        messages, tools = list(episode.trajectory.messages), episode.environment.definitions or None
        sample = episode.attempt.seed[-1]
        return ChatRequest(messages, tools, options.max_new_tokens, options.sampling_temperature, sample)

    def respond(episode: Episode, reply: ChatReply) -> None:
        if reply.fault in (None, "cut off", "empty"):
            parts = Parts.of(reply.message) if reply.message else Parts(cut_off=reply.fault == "cut off")
            return episode.respond(parts)
        episode.trajectory.messages.append(Parts().as_message())
        episode.end(Ending.REFUSED)

    threads = ThreadPoolExecutor(len(episodes))
    try:
        list(threads.map(Episode.start, episodes))
        while episodes := [episode for episode in episodes if not episode.trajectory.ending]:
            list(threads.map(respond, episodes, ask(list(map(request, episodes)))))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
