"""Has a model make rollouts: one answer to each prompt, or whole conversations with an environment."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from lm_assets.agents.background import Background
from lm_assets.agents.episode import MOST_AT_ONCE, Episode
from lm_assets.agents.tools.environment import Environment
from lm_assets.agents.trajectory import Attempt, Ending, Trajectory
from lm_assets.agents.transcript import Transcript, TurnFormat
from lm_assets.data.dataset.index import Prompt, Segment
from lm_assets.data.limits import BadRow
from lm_assets.errors import UserError
from lm_assets.evaluation.references import callable_tools, reference_of, tools_of
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampler import Sampler
from lm_assets.inference.sampling import Answer, Request

_PATIENCE_SECONDS, _PATIENCE_FOR_EACH = 1.0, 0.02


@dataclass(frozen=True)
class Limits:
    max_new_tokens: int
    """For each reply."""
    max_length: int
    """For each sequence."""
    temperature: float

    def request(self, prompt: list[int], seed: tuple[int, ...], media: Any) -> Request:
        room = min(self.max_new_tokens, self.max_length - len(prompt))
        return Request(prompt, room, self.temperature, seed, media=media)


class Player(Protocol):
    sampler: Sampler

    def check(self, row: Prompt) -> None:
        """Raises now, before anything costly runs, if this row could not be played."""

    def play(self, attempts: list[Attempt]) -> list[Trajectory]:
        """If the model is sharded, every process must call this at the same time."""

    def close(self) -> None: ...


class SingleTurn:
    def __init__(self, sampler: Sampler, tokenizer: Any, limits: Limits) -> None:
        self.sampler, self._reader, self._limits = sampler, ReplyReader(tokenizer), limits

    def check(self, row: Prompt) -> None:
        """The training set has removed any prompt that leaves no room."""

    def play(self, attempts: list[Attempt]) -> list[Trajectory]:
        answers = [Answer(self._limits.request(row.ids, seed, row.media)) for row, _, seed in attempts]
        self.sampler.write(answers)
        return [self._trajectory(at.row, answer) for at, answer in zip(attempts, answers, strict=True)]

    def close(self) -> None:
        self.sampler.close()

    def _trajectory(self, row: Prompt, answer: Answer) -> Trajectory:
        tools = callable_tools(tools_of(row.fields), reference_of(row.reference, row.fields))
        cut_off = answer.stop is None
        reply = self._reader.read(answer.tokens, self._reader.opens_thought(row.ids), tools, cut_off)
        ids = np.array([*row.ids, *answer.sampled], np.int64)
        return Trajectory(
            row,
            [*row.messages, reply.as_message()],
            len(row.messages),
            Ending.CUT_OFF if cut_off else Ending.ANSWERED,
            segments=[Segment(ids, np.arange(len(ids)) >= len(row.ids), media=row.media)],
            logprobs=answer.sampler_logprobs,
        )


@dataclass
class Agent:
    """A model with an environment. Each rollout goes on as soon as its own tools have answered."""

    sampler: Sampler
    environment: Environment
    turns: TurnFormat
    limits: Limits
    _definition_tokens: int | None = field(default=None, init=False)

    def check(self, row: Prompt) -> None:
        if self._definition_tokens is None:
            self._definition_tokens = len(self.transcript(row, row.messages).ids) - len(row.ids)
        self._require_room(row, len(row.ids) + self._definition_tokens)

    def play(
        self, attempts: list[Attempt], on_done: Callable[[int, Trajectory], Any] = lambda *_: None
    ) -> list[Trajectory]:
        """`on_done` gets each attempt's place and trajectory, as soon as that has ended."""
        return _Play(self, attempts, on_done).run()

    def close(self) -> None:
        self.environment.close()
        self.sampler.close()

    def transcript(self, row: Prompt, messages: list[Any]) -> Transcript:
        try:
            transcript = Transcript(self.turns, messages)
        except BadRow as fault:
            raise UserError(f"{row.where}: {fault}.") from None
        self._require_room(row, len(transcript.ids))
        return transcript

    def _require_room(self, row: Prompt, tokens: int) -> None:
        if tokens >= self.limits.max_length:
            raise UserError(
                f"{row.where}: with the tools' definitions its prompt has {tokens:,} tokens, and a rollout "
                f"may have {self.limits.max_length:,}. Shorten it, or set a higher `data.max_length` if the "
                "model's context allows one."
            )


@dataclass(eq=False)
class _Rollout:
    place: int
    episode: Episode
    transcript: Transcript | None = None


class _Play:
    """One call of `Agent.play`. Only the episodes' methods run on other threads."""

    def __init__(
        self, agent: Agent, attempts: list[Attempt], on_done: Callable[[int, Trajectory], Any]
    ) -> None:
        self._agent, self._on_done = agent, on_done
        self._rollouts = [_Rollout(at, Episode(agent.environment, one)) for at, one in enumerate(attempts)]
        self._unstarted, self._writing = deque(self._rollouts), dict[Answer, _Rollout]()
        patience = _PATIENCE_SECONDS + _PATIENCE_FOR_EACH * len(attempts)
        self._tools = Background[_Rollout](MOST_AT_ONCE, patience if agent.sampler.is_exact else 0)

    def run(self) -> list[Trajectory]:
        sampler, tools = self._agent.sampler, self._tools
        try:
            for _ in range(MOST_AT_ONCE):
                self._start_another()
            while sampler.anyone_busy(bool(tools)):
                ready = self._advance(tools.when_idle())
                sampler.write(ready, self._replied, lambda: self._advance(tools.after_pass()))
        finally:
            tools.close()
            sampler.forget()
        return [rollout.episode.trajectory for rollout in self._rollouts]

    def _start_another(self) -> None:
        if self._unstarted:
            self._tools.submit(rollout := self._unstarted.popleft(), rollout.episode.start)

    def _advance(self, rollouts: list[_Rollout]) -> list[Answer]:
        """The next replies to write, for rollouts whose environment has had its turn."""
        answers = {answer: rollout for rollout in rollouts if (answer := self._next_answer(rollout))}
        self._writing |= answers
        # Equal prompts are computed once if they lie together.
        return sorted(answers, key=lambda answer: answer.request.token_keys)

    def _next_answer(self, rollout: _Rollout) -> Answer | None:
        episode, trajectory, limits = rollout.episode, rollout.episode.trajectory, self._agent.limits
        if not rollout.transcript:
            rollout.transcript = self._agent.transcript(trajectory.row, trajectory.messages)
        elif trajectory.ending:
            trajectory.segments, rollout.transcript = rollout.transcript.segments, None
            self._on_done(rollout.place, trajectory)
            self._start_another()
            return None
        elif ending := self._add_results(rollout.transcript, trajectory):
            self._tools.submit(rollout, partial(episode.end, ending))
            return None
        seed = (trajectory.turns, *episode.attempt.seed)
        return Answer(limits.request(rollout.transcript.ids, seed, rollout.transcript.media))

    def _add_results(self, transcript: Transcript, trajectory: Trajectory) -> Ending | None:
        """Says why the rollout cannot go on, if it cannot."""
        try:
            transcript.add_results(trajectory.messages)
        except BadRow:
            return Ending.REFUSED
        return Ending.CONTEXT_FULL if len(transcript.ids) >= self._agent.limits.max_length else None

    def _replied(self, answer: Answer) -> None:
        rollout = self._writing.pop(answer)
        assert rollout.transcript
        rollout.transcript.add_sampled(answer.sampled)
        rollout.episode.trajectory.logprobs += answer.sampler_logprobs
        reply = self._agent.turns.read(answer.request.prompt, answer.tokens, answer.stop is None)
        self._tools.submit(rollout, partial(rollout.episode.respond, *reply))
