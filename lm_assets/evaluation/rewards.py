"""Scores an answer, by a built-in rule or by the user's functions."""

import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_assets.data.dataset.index import Prompt
from lm_assets.data.limits import BadRow
from lm_assets.data.records.prompts import with_image_markers
from lm_assets.data.records.user_code import load_function, read_code, user_traceback
from lm_assets.errors import UserError, first_line
from lm_assets.evaluation.answer_rules import MATH_VERIFY_RULES, RULES, Expected, import_math_verify
from lm_assets.evaluation.references import reference_of
from lm_assets.inference.reply_form import Parts
from lm_assets.recipe.spelling import did_you_mean

_KEY = "objective.rewards"


@dataclass(frozen=True)
class Reward:
    name: str
    code: str | None = None
    """The user's file and its modules. It travels with a job, and is in the model's fingerprint."""
    key: str = _KEY
    """The recipe's key that names it."""

    @classmethod
    def named(cls, project: Path, name: str, key: str = _KEY) -> "Reward":
        if ":" in name:
            return cls(name, read_code(key, project, name), key)
        if name not in RULES:
            raise UserError(
                f"{key}: there is no `{name}`{did_you_mean(name, RULES) or '.'} "
                f"The rules are {', '.join(RULES)}, or your own as `file.py:function`."
            )
        return cls(name, key=key)

    @property
    def _role(self) -> str:
        return "metric" if self.key.endswith("metric") else "reward"

    def load(self) -> Callable[..., Any]:
        """The user's function. Raises if it cannot be loaded, or cannot take the arguments that it gets."""
        assert self.code is not None
        function = load_function(self.key, self.name, self.code)
        if _takes_reply(function) is None:
            raise UserError(
                f"{self.key}: `{self.name}` cannot be called as a {self._role}; define it with the "
                "parameters `(messages, answer, row)`, or `(messages, answer, row, reply)`."
            )
        return function

    def check(self, prompt: Prompt) -> None:
        """Raises now, before any answer is generated, if this row could not be scored."""
        if self.name in MATH_VERIFY_RULES:
            import_math_verify()
        if self.code is None:
            self._expected(prompt)
        else:
            self.load()

    def __call__(self, prompt: Prompt, reply: Parts | str) -> float:
        """A plain text stands for a finished reply with that content. Of named scores, the first counts."""
        reply = Parts(content=reply) if isinstance(reply, str) else reply
        if self.code is None:
            return RULES[self.name].grade(reply, self._expected(prompt))[1]
        scores = self.scores(prompt, reply)
        return next(iter(scores.values())) if isinstance(scores, dict) else scores

    def scores(self, prompt: Prompt, reply: Parts) -> float | dict[str, float]:
        """What the user's function gives: a number, or several by name."""
        function, messages, answer = self.load(), with_image_markers(prompt.messages), reply.content
        where = f"{prompt.where}: the {self._role} `{self.name}`"
        more = {"reply": deepcopy(reply)} if _takes_reply(function) else {}
        try:
            value = function(deepcopy(messages), answer, deepcopy(prompt.fields), **more)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{where} fails on the answer {answer[:200]!r} ({type(error).__name__}: "
                f"{first_line(error)}).\n{user_traceback(error)}"
            ) from None
        named = {str(name): _number(item) for name, item in value.items()} if isinstance(value, dict) else {}
        if not all(map(math.isfinite, named.values() or [_number(value)])):
            raise UserError(
                f"{where} gives {value!r:.60} for the answer {answer[:200]!r}; make it give a finite number, "
                "or a dict of them."
            )
        return named or _number(value)

    def _expected(self, prompt: Prompt) -> Expected:
        try:
            return RULES[self.name].expected(reference_of(prompt.reference, prompt.fields))
        except BadRow as fault:
            raise UserError(
                f"{prompt.where}: {fault.cause} for the reward `{self.name}` to compare with; {fault.fix}."
            ) from None


def _takes_reply(function: Callable[..., Any]) -> bool | None:
    """Whether it has a further parameter named `reply`. None if it fits neither form of call."""
    asks = _asks_for_reply(inspect.signature(function))
    try:  # A decorator may supply some of the arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind(0, 0, 0, **({"reply": 0} if asks else {}))
    except TypeError:
        return None
    return asks


def _asks_for_reply(signature: inspect.Signature) -> bool:
    """One of the first three parameters may also be called `reply`, and still gets its usual value."""
    reply = signature.parameters.get("reply")
    return bool(reply and (reply.kind == reply.KEYWORD_ONLY or "reply" in list(signature.parameters)[3:]))


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
