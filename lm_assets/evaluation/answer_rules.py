"""The rules that say whether a generated answer matches its reference."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

# MetaMathQA's marker, and GSM8K's own.
_MARKER = re.compile(r"The answer is:|####")
_NUMBER = re.compile(r"([-+\u2212]?)\$?(\d{1,99}(?:,\d{3})*(?:\.\d{1,99})?|\.\d{1,99})(?: ?/ ?(\d{1,99}))?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_ARGUMENT = r"(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|[^{}\\\[])"


class Rule(NamedTuple):
    """Each part gives the form that is compared, or None where the text has no answer."""

    prediction: Callable[[str], str | None]
    reference: Callable[[str], str | None]


def _marked(text: str) -> str | None:
    *before, last = _MARKER.split(text)
    return last if before else None


def _number(text: str | None) -> str | None:
    """Nothing is rounded: 2.6 is not 3."""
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


def _math_prediction(text: str) -> str | None:
    if (rest := _marked(text)) is None:
        return None
    answer = re.split(r"\.[ \t]*(?:\n|\Z)", rest)[0]
    return _normal(_boxed(answer) or answer)


def _math_reference(text: str) -> str | None:
    return _normal(text if _is_bare(text) else _boxed(text) or "") or _math_prediction(text)


def _is_bare(text: str) -> bool:
    """The final answer alone, as some copies of MATH have it."""
    return not (_BOX.search(text) or _MARKER.search(text) or re.search(r"[a-z]{2} [a-z]{2}|\n", text.strip()))


def _normal(text: str) -> str | None:
    text = text.replace("\\\\", "\\")
    text = re.sub(
        r"(?<=\S)\s*\\(?:text|mbox)\{ [^{}]*\}(?:\^\{?\d\}?)?\s*\$?\s*$", "", text.strip()
    )  # A unit.
    text = re.sub(r"\^\{\\circ\}|\^\\circ|°|\\left|\\right|\\?[%$]|\\[!,; ]|\s", "", text)
    text = re.sub(r"^[^=]{1,2}=(?=[^=]*$)", "", re.sub(r"\\[dt]frac", r"\\frac", text))
    text = re.sub(r"(?<![\d}])\.(?=\d)", "0.", text)
    text = re.sub(rf"\\sqrt{_ARGUMENT}", lambda m: "\\sqrt" + _braced(m[1]), text)
    text = re.sub(rf"\\frac{_ARGUMENT}{_ARGUMENT}", lambda m: "\\frac" + _braced(m[1]) + _braced(m[2]), text)
    text = re.sub(r"^(-?)(\d+)/(\d+)$", r"\1\\frac{\2}{\3}", "1/2" if text == "0.5" else text)
    return re.sub(r"^\\frac\{-(\d+)\}", r"-\\frac{\1}", text) or None


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


RULES = {
    "exact_match": Rule(str.strip, str.strip),
    "gsm8k": Rule(lambda text: _number(_marked(text)), _gsm8k_reference),
    "math": Rule(_math_prediction, _math_reference),
}
