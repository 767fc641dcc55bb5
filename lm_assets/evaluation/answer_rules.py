"""The rules that say how well a generated answer matches its reference."""

import json
import logging
import operator
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.output.json_schema import parse_json
from lm_assets.data.output.spec import label_key
from lm_assets.errors import UserError
from lm_assets.evaluation import final_answers
from lm_assets.evaluation.overlap import rouge_l, token_f1
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts

_MATH_SECONDS = 5


class Expected(NamedTuple):
    """What a reference asks of a reply."""

    answer: str
    is_calls: bool = False
    """The answer lists tool calls, as `calls_text` writes them."""


class Rule(NamedTuple):
    """A scoring rule. `prediction` and `reference` extract a text's answer, or None if it has none."""

    prediction: Callable[[str], str | None]
    reference: Callable[[str], str | None]
    compare: Callable[[str, str], float] = operator.eq
    needs: str | None = None
    """What a reference must have. A rule that needs nothing also compares tool calls."""
    graded: bool = False
    """It gives any score from 0 to 1, and not only right or wrong."""
    unfinished: Callable[[str], str | None] | None = None
    """Takes the place of `prediction` for a reply that was cut off."""

    def expected(self, reference: Parts) -> Expected:
        """Raises `BadRow` if no reply could be scored against this reference."""
        if reference.calls and not self.needs:
            return Expected(calls_text(reference.calls), is_calls=True)
        if not (reference.content.strip() or reference.calls):
            raise BadRow(
                "has no answer",
                "add one, or name its field, as in `columns: {prompt: question, completion: answer}`",
            )
        if (answer := self.reference(reference.content)) is None:
            raise BadRow(f"its answer lacks {self.needs}", "add one, or use `exact_match`")
        return Expected(answer)

    def grade(self, reply: Parts, expected: Expected) -> tuple[str | None, float]:
        """The answer that a reply gives, and its score."""
        if reply.calls or expected.is_calls:
            calls = calls_text(reply.calls) or None
            return calls, float(expected.is_calls and calls == expected.answer)
        answer = (self.unfinished if reply.cut_off and self.unfinished else self.prediction)(reply.content)
        return answer, self.score(answer, expected.answer)

    def score(self, answer: str | None, expected: str) -> float:
        return 0.0 if answer is None else float(self.compare(answer, expected))


def calls_text(calls: list[Call]) -> str:
    """A line for each call. Equal calls give equal text, whatever their order and that of their arguments."""

    return "\n".join(sorted(f"{name}({_comparable(given)})" for name, given in calls))


def _comparable(value: Any) -> str:
    """JSON that is equal for equal values, whatever the order of keys and the spelling of numbers."""

    def number(written: str) -> float:
        return int(value) if (value := float(written)).is_integer() else value

    return json.dumps(json.loads(json.dumps(value), parse_float=number), ensure_ascii=False, sort_keys=True)


def _json(text: str) -> str | None:
    try:
        return _comparable(parse_json(text))
    except ValueError:
        return None


def _stated(text: str) -> str | None:
    """Only an answer that is marked as final. The last number of unfinished working is none."""
    alone = final_answers.formula(text)
    is_number = alone and final_answers.number(alone, letters_are_units=False) is not None
    return alone if is_number else final_answers.stated(text)


def _final(text: str) -> str | None:
    return final_answers.stated(text) or final_answers.concluded(text)


def _math_prediction(text: str) -> str | None:
    return final_answers.formula(text) or _final(text) or final_answers.bare(text)


def _math_reference(text: str) -> str | None:
    return final_answers.boxed(text) or final_answers.stated(text) or final_answers.bare(text)


def _math_equal(answer: str, expected: str) -> bool:
    given, wanted = (final_answers.number(latex, letters_are_units=False) for latex in (answer, expected))
    if given is None or wanted is None:
        return answer == expected or _verified(answer, expected)
    if ("%" in answer) != ("%" in expected) and given != wanted:
        return given == wanted * 100 if "%" in answer else given * 100 == wanted
    # A fraction with no end in decimals may be written to six places.
    has_no_end = 10**50 % given.denominator or 10**50 % wanted.denominator
    return (
        round(given, 6) == round(wanted, 6) != 0
        if has_no_end and "." in answer + expected
        else given == wanted
    )


def _as_number(answer: str | None) -> str | None:
    """An answer's result as an exact fraction, or as LaTeX where it has yet to be worked out."""
    result = re.split(r"=|≈|\\approx", answer or "")[-1].strip()
    value = final_answers.number(result, letters_are_units=True)
    return str(value) if value is not None else result if re.search(r"\d", result) else None


def _gsm8k_reference(text: str) -> str | None:
    answer = _as_number(final_answers.stated(text) or final_answers.bare(text))
    return answer if answer and _is_fraction(answer) else None


def _gsm8k_equal(answer: str, expected: str) -> bool:
    return answer == expected or (not _is_fraction(answer) and _verified(answer, expected))


def _is_fraction(answer: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(?:/0*[1-9]\d*)?", answer))


def _verified(answer: str, expected: str) -> bool:
    gold, given = (_parsed(f"\\boxed{{{latex}}}") for latex in (expected, answer))
    return import_math_verify().verify(gold, given, timeout_seconds=_seconds())


@lru_cache(maxsize=256)
def _parsed(text: str) -> list[Any]:
    """Only as LaTeX, so that no number is picked out of a formula that cannot be parsed."""
    library = import_math_verify()
    return library.parse(text, [library.LatexExtractionConfig()], parsing_timeout=_seconds())


def _seconds() -> int | None:
    """math-verify's time limit. It uses an alarm signal, which only the main thread can set."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def import_math_verify() -> Any:
    try:
        import math_verify
    except ImportError:
        raise UserError("`math` and `gsm8k` need math-verify where they run; install it there.") from None
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


STRUCTURED_RULES = ("labels", "json", "tool_calls")
MATH_VERIFY_RULES = ("gsm8k", "math")
RULES = {
    "exact_match": Rule(str.strip, str.strip),
    "labels": Rule(str.strip, str.strip, lambda answer, expected: label_key(answer) == label_key(expected)),
    "json": Rule(_json, _json, needs="valid JSON"),
    # Where no call is wanted, any reply without one is right.
    "tool_calls": Rule(str.strip, str.strip, lambda answer, expected: True),
    "gsm8k": Rule(
        lambda text: _as_number(_final(text)),
        _gsm8k_reference,
        _gsm8k_equal,
        "a number after `#### `",
        unfinished=lambda text: _as_number(_stated(text)),
    ),
    "math": Rule(_math_prediction, _math_reference, _math_equal, "a `\\boxed{}`", unfinished=_stated),
    "f1": Rule(str.strip, str.strip, token_f1, graded=True),
    "rouge_l": Rule(str.strip, str.strip, rouge_l, graded=True),
}
