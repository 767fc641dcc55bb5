"""Which of a teacher's answers to one prompt are trained on."""

from typing import NamedTuple

from lm_assets.data.dataset.index import Prompt
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.asking.exchange import ChatReply
from lm_assets.inference.reply_form import Parts
from lm_assets.recipe.schema.answers import Answers


class Rejection(NamedTuple):
    cause: str
    reason: str
    """Words that complete "the teacher's answer ..."."""


def filter_replies(
    prompt: Prompt, replies: list[ChatReply], options: Answers, reward: Reward | None
) -> list[Rejection | None]:
    """For each reply, why it is left out, or None if it is kept."""
    rejections: list[Rejection | None] = []
    passed: dict[int, float] = {}
    for at, reply in enumerate(replies):
        if reply.fault:
            rejections.append(Rejection(reply.fault, f"is {reply.fault}"))
        elif any(reply.message == replies[earlier].message for earlier in passed):
            rejections.append(Rejection("repeated", "repeats another"))
        elif (score := _score(prompt, reply, reward, options)) < options.min_reward:
            reason = f"has a reward of {score:g}, below `answers.min_reward`"
            rejections.append(Rejection("low reward", reason))
        else:
            rejections.append(None)
            passed[at] = score
    if options.keep == "best":
        for at in sorted(passed, key=lambda at: -passed[at])[1:]:
            rejections[at] = Rejection("not the best", "is not the best")
    return rejections


def _score(prompt: Prompt, reply: ChatReply, reward: Reward | None, options: Answers) -> float:
    return reward(prompt, Parts.of(reply.message)) if reward and reply.message else options.min_reward
