"""Which of a teacher's answers to one prompt are trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_assets.agents.trajectory import Ending, Trajectory
from lm_assets.data.records.record import Message
from lm_assets.recipe.schema.answers import Answers

_UNFINISHED = {
    Ending.CUT_OFF: "cut off",
    Ending.MAX_TURNS: "out of turns",
    Ending.CONTEXT_FULL: "out of context",
    Ending.CRASHED: "ended by a crashed tool",
    Ending.REFUSED: "a refusal",
}


@dataclass(frozen=True)
class TeacherAnswer:
    turns: list[Message]
    """One reply, or a rollout's replies with the tools' results between them."""
    fault: str | None = None
    """Why it cannot be trained on, in words that complete "the teacher's answer is ..."."""
    detail: str = ""
    asked: str | None = None
    """For a rollout, the prompt's last message with what the environment added to it."""
    tools: list[Any] | None = None
    reward: float | None = None
    """The environment's."""

    @classmethod
    def of_rollout(cls, trajectory: Trajectory, tools: list[Any]) -> "TeacherAnswer":
        fault = _UNFINISHED.get(trajectory.ending or Ending.ANSWERED)
        fault = fault or ("marred by an invalid call" if trajectory.invalid_calls else None)
        fault = fault or (None if trajectory.reply.content.strip() else "empty")
        asked, *turns = trajectory.messages[trajectory.prompt_length - 1 :]
        return cls(turns, fault, "", asked["content"], tools, next(iter(trajectory.rewards.values()), None))

    @property
    def text(self) -> str:
        return self.turns[-1]["content"] if self.turns else ""

    def conversation(self, prompt: list[Message]) -> list[Message]:
        *earlier, last = prompt
        return [*earlier, last if self.asked is None else last | {"content": self.asked}, *self.turns]


class Rejection(NamedTuple):
    cause: str
    reason: str
    """Words that complete "the teacher's answer ..."."""


def filter_answers(
    answers: list[TeacherAnswer], options: Answers, score_of: Callable[[TeacherAnswer], float | None]
) -> list[Rejection | None]:
    """For each answer, why it is left out, or None if it is kept. One with no score passes."""
    rejections: list[Rejection | None] = []
    passed: dict[int, float] = {}
    for at, answer in enumerate(answers):
        if answer.fault:
            rejections.append(Rejection(answer.fault, f"is {answer.fault}"))
        elif any(answer.turns == answers[earlier].turns for earlier in passed):
            rejections.append(Rejection("repeated", "repeats another"))
        elif (score := score_of(answer)) is not None and score < options.min_reward:
            reason = f"has a reward of {score:g}, below `answers.min_reward`"
            rejections.append(Rejection("low reward", reason))
        else:
            rejections.append(None)
            passed[at] = score or 0
    if options.keep == "best":
        for at in sorted(passed, key=lambda at: -passed[at])[1:]:
            rejections[at] = Rejection("not the best", "is not the best")
    return rejections
