"""Scores an answer, by a built-in rule or by the user's functions."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_assets.data.dataset.index import Prompt
from lm_assets.data.records.user_code import load_function, read_code
from lm_assets.errors import UserError, first_line
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.recipe.spelling import nearest

_KEY = "objective.rewards"


@dataclass(frozen=True)
class Reward:
    name: str
    code: str | None = None
    """The source of the user's file. It travels with a job, and is in the model's fingerprint."""
    key: str = _KEY
    """The recipe's key that names it."""

    @classmethod
    def named(cls, project: Path, name: str, key: str = _KEY) -> "Reward":
        if ":" in name:
            return cls(name, read_code(key, project, name), key)
        if name not in RULES:
            raise UserError(
                f"{key}: there is no `{name}`; did you mean `{nearest(name, RULES)}`? "
                f"The rules are {', '.join(RULES)}, or your own as `file.py:function`."
            )
        return cls(name, key=key)

    def load(self) -> Callable[..., Any]:
        assert self.code is not None
        return load_function(self.key, self.name, self.code)

    def check(self, prompt: Prompt) -> None:
        """Raises now, before any answer is generated, if this row could not be scored."""
        if self.code is None:
            self._expected(prompt)
        else:
            self.load()

    def __call__(self, prompt: Prompt, answer: str) -> float:
        if self.code is None:
            rule = RULES[self.name]
            return rule.score(rule.prediction(answer), self._expected(prompt))
        role = "metric" if self.key.endswith("metric") else "reward"
        function, where = self.load(), f"{prompt.where}: the {role} `{self.name}`"
        try:
            value = function(deepcopy(prompt.messages), answer, deepcopy(prompt.fields))
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{where} fails on the answer {answer[:200]!r} ({type(error).__name__}: "
                f"{first_line(error)}); mend it, as `def {role}(messages, answer, row) -> float`."
            ) from None
        if not math.isfinite(number := _number(value)):
            raise UserError(
                f"{where} gives {value!r:.60} for the answer {answer[:200]!r}; make it give a finite number."
            )
        return number

    def _expected(self, prompt: Prompt) -> str:
        if prompt.reference is None:
            raise UserError(
                f"{prompt.where}: has no answer for the reward `{self.name}` to compare with; add one, "
                "or name its field, as in `columns: {prompt: question, completion: answer}`."
            )
        if (expected := RULES[self.name].reference(prompt.reference)) is None:
            raise UserError(
                f"{prompt.where}: its answer lacks {RULES[self.name].needs}, which the reward "
                f"`{self.name}` compares with; add one, or use `exact_match`."
            )
        return expected


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
