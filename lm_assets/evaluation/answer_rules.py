"""The rules that say how well a generated answer matches its reference."""

import logging
import operator
import re
import threading
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from lm_assets.errors import UserError
from lm_assets.evaluation.overlap import rouge_l, token_f1

# MetaMathQA's marker, and GSM8K's.
_MARKER = re.compile(r"The answer is:|####")
_NUMBER = re.compile(r"([-+\u2212]?)\$?(\d{1,99}(?:,\d{3})*(?:\.\d{1,99})?|\.\d{1,99})(?: ?/ ?(\d{1,99}))?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_MATH_SECONDS = 5


class Rule(NamedTuple):
    """A scoring rule. `prediction` and `reference` extract a text's answer, or None if it has none."""

    prediction: Callable[[str], str | None]
    reference: Callable[[str], str | None]
    compare: Callable[[str, str], float] = operator.eq
    needs: str = "an answer"
    """What a reference must have."""
    graded: bool = False
    """It gives any score from 0 to 1, and not only right or wrong."""

    def score(self, answer: str | None, expected: str) -> float:
        return 0.0 if answer is None else float(self.compare(answer, expected))


def _marked(text: str) -> str | None:
    *before, last = _MARKER.split(text)
    return last if before else None


def _number(text: str | None) -> str | None:
    """The first number in a text, as an exact fraction."""
    if not (match := _NUMBER.search(text or "")) or int(match[3] or 1) == 0:
        return None
    value = Fraction(match[2].replace(",", "")[:300]) / int(match[3] or 1)
    return str(value if match[1] in "+" else -value)


def _gsm8k_reference(text: str) -> str | None:
    return _number(text if _NUMBER.fullmatch(text.strip()) else _marked(text))


def _boxed(text: str) -> str | None:
    *before, last = _BOX.split(text)
    if not before:
        return None
    if not last.startswith("{"):
        return last.partition("$")[0]
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", last):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return last[1 : brace.start()]
    return None


def _stated(text: str) -> str | None:
    """What follows a marker, which is LaTeX with or without its dollar signs."""
    answer = re.split(r"\.[ \t]*(?:\n|\Z)", _marked(text) or "")[0]
    return _without_dollars(_boxed(answer) or answer)


def _without_dollars(latex: str) -> str | None:
    return re.sub(r"(?<!\\)\$", "", latex).strip() or None


def _math_prediction(text: str) -> str | None:
    if stated := _stated(text):
        return stated
    return next((parsed for parsed in _parsed(text) if isinstance(parsed, str)), None)


def _math_reference(text: str) -> str | None:
    return _without_dollars(text if _is_bare(text) else _boxed(text) or "") or _stated(text)


def _is_bare(text: str) -> bool:
    """Whether the text is only a final answer, as in some copies of MATH."""
    return not (_BOX.search(text) or _MARKER.search(text) or re.search(r"[a-z]{2} [a-z]{2}|\n", text.strip()))


def _math_equal(answer: str, expected: str) -> bool:
    gold, given = (_parsed(f"\\boxed{{{latex}}}") for latex in (expected, answer))
    return answer == expected or _math_verify().verify(gold, given, timeout_seconds=_seconds())


@lru_cache(maxsize=256)
def _parsed(text: str) -> list[Any]:
    return _math_verify().parse(text, parsing_timeout=_seconds())


def _seconds() -> int | None:
    """math-verify's time limit. It uses an alarm signal, which only the main thread can set."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def _math_verify() -> Any:
    try:
        import math_verify
    except ImportError:
        raise UserError("`math` needs math-verify where it runs; run `pip install math-verify`.") from None
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


RULES = {
    "exact_match": Rule(str.strip, str.strip),
    "gsm8k": Rule(lambda text: _number(_marked(text)), _gsm8k_reference, needs="a number after `#### `"),
    "math": Rule(_math_prediction, _math_reference, _math_equal, "a `\\boxed{}`"),
    "f1": Rule(str.strip, str.strip, token_f1, graded=True),
    "rouge_l": Rule(str.strip, str.strip, rouge_l, graded=True),
}
