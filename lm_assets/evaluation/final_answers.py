"""Finds a solution's final answer as a reader would, through Markdown, LaTeX and prose."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction

_BOLD = "\u2063"
"""An invisible mark that takes the place of emphasis around a number."""
_LONGEST = 1000
"""The most characters in an answer. A model that is caught in a loop writes far more."""
_TRIED = 32
"""How many of a solution's last boxes, and of its last markers, may hold its answer."""
_SPELLINGS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00a0\u2009\u202f", " ")
    | {chr(code): chr(code - 0xFEE0) for code in (0xFF05, 0xFF0B, 0xFF0D, 0xFF0E, *range(0xFF10, 0xFF1B))}
    | {
        chr(code): " " + unicodedata.normalize("NFKC", chr(code)).replace("\u2044", "/")
        for code in b"\xbc\xbd\xbe"
    }
    | {"\u3002": ". ", "\uff0c": ", ", "\u2014": "; ", "\r": "", _BOLD: ""}
)
_EMPHASIS = re.compile(
    r"(?<![A-Za-z0-9*)}\\])(\*{1,3}|_{1,2}|`+)(?=[^\s*])(.{1,300}?)(?<=\S)\1(?![A-Za-z0-9])"
)
_NOTE_OR_TAG = re.compile(r"<<[^<>\n]*>>|</?\|?[A-Za-z_]{3,}\|?>|</?[bi]>|^ *```.*", re.MULTILINE)
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,?\\!|\\[,; ]|\\text\{,\}|~) ?(?=\d{3}(?!\d))")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BETWEEN_BOXES = re.compile(r"(?:[ $,]|\\[(),;]|\\q?quad|\\text\{|\}|\band\b|\bor\b)*")
_MARKER = re.compile(
    r"(?P<hashes>####+)|(?P<sure>final answer(?: is\b)?|answer (?:is|(?:would|will|must) be)\b|答案[是为為]?)"
    r"|answer(?: - |(?= *[:;=]| *$))",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:\n *[-*] |[\s:;=,>]|\b(?:about|approximately|exactly|therefore|thus|then|simply|just|equal to)\b)*",
    re.IGNORECASE,
)
_NUMBERING = re.compile(
    r"^ *+#*+ *(?:(?:step|part|method) \d+\b|(?:\d+[.)]|[-*]) +(?=\S))|^ *#+", re.IGNORECASE | re.MULTILINE
)
_ASIDE = re.compile(rf"(?<!\\)\([^()\n]*\b[a-z]{{3}}[^()\n]*\)|\bnot {_BOLD}?[-$]*\d+(?:[.,/]\d+)*")

# A dollar sign closes a formula only after a character, and not before a digit. Others are currency.
_FORMULA = (
    r"\$\$[^$]+\$\$|\\\[(?:(?!\\\[)[\s\S])+?\\\]|\\\((?:(?!\\\().)+?\\\)"
    r"|(?<!\\)\$(?!\s)(?:\\\$|[^$\n])+?(?<![\s\\])\$(?![-\d])|\\[A-Za-z]+(?:\{[^{}]*\})*|\\."
)
_IN_FORMULAS = (
    "and|or|sin|cos|tan|cot|log|exp|sqrt|squared|cubed|times|plus|thousand|million|billion|trillion"
)
_WORD = (
    rf"(?<![\w{{^])(?!(?:{_IN_FORMULAS})\b)(?:[a-z]+['\u2019][a-z]+|[a-z]{{3,}}"
    r"|is|of|in|to|so|we|it|at|on|by|be|as|an|if|he|up|no|do|my|us|me|[ai](?= [a-z]{2}))\b"
    r"|[\u0400-\u1fff\u3040-\ud7ff]+"
)
_SENTENCE_END = re.compile(rf"{_FORMULA}|(?P<cut>[.?!](?=\s|\Z)|\n)")
_PROSE = re.compile(rf"{_FORMULA}|(?P<cut>{_WORD}|[:;](?!\d))", re.IGNORECASE)
_DELIMITER = re.compile(rf"(?<!\\)\$|\\[()\[\]]|{_BOLD}")

_SCALES = {"k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_STYLE = re.compile(r"\\(?:text\w*|math\w+|mbox|boldsymbol|operatorname)\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"\\(?:displaystyle|left|right|[!$])|(?:\^\{?\\circ\}?|°) ?[CF]?|[$£¥€₹\"]|\b(?:USD|EUR|Rs\.?)"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) *(?:(?:(?P<whole>\d{1,99}) +)?(?P<top>\d{1,99}) ?/ ?(?P<bottom>0*[1-9]\d{0,98})"
    r"|(?P<digits>(?:[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|(?:[, '\u2019_]\d{3}){1,30})|\d{1,99})(?:\.\d{1,99})?"
    r"|\.\d{1,99})(?:e(?P<exponent>[-+]?\d{1,2}))?)"
    rf"(?: *(?P<scale>{'|'.join(_SCALES)})\b)?(?: *\\?%)?"
    r"(?P<unit> *(?!pi\b|π|squared|cubed)[^\W\d]+(?:[ ./]+[^\W\d]+)*(?:\^\{?[23]\}?)?)?[ .&]*",
    re.IGNORECASE,
)


def boxed(solution: str) -> str | None:
    """What the last `\\boxed{}` holds, as LaTeX."""
    return max(_boxes(_unstyled(solution)), default=(0, None))[1]


def stated(solution: str) -> str | None:
    """The last answer that is boxed, or follows `####` or words such as "the answer is", as LaTeX."""
    text = _unstyled(solution)
    boxes = list(_boxes(text))
    marked = [(marker.start(), _after(marker, bool(boxes))) for marker in [*_MARKER.finditer(text)][-_TRIED:]]
    return max([*boxes, *((at, answer) for at, answer in marked if answer)], default=(0, None))[1]


def concluded(solution: str) -> str | None:
    """The value that a solution ends on, where nothing marks it as the answer."""
    text = _NUMBERING.sub("", _unstyled(solution))
    sentences = (sentence.strip()[-_LONGEST:] for sentence in reversed(_split(_SENTENCE_END, text)))
    return next(filter(None, map(_main_value, sentences)), None)


def bare(solution: str) -> str | None:
    """The whole text, if it is only an answer, as in some copies of MATH."""
    text = _unstyled(solution).strip()
    worded = re.search(r"[a-z]{2} [a-z]{2}|\n", _STYLE.sub("", text))
    return None if worded or text[_LONGEST:] or _BOX.search(text) or _MARKER.search(text) else _latex(text)


def formula(solution: str) -> str | None:
    """The whole text, if it is a number or a formula with no word around it."""
    alone = bare(solution)
    return alone if alone and "#" not in alone and len(_split(_PROSE, alone)) == 1 else None


def number(answer: str, letters_are_units: bool) -> Fraction | None:
    """The exact value of an answer that is one number, with any sign, separators, currency and unit.

    Without `letters_are_units`, a single letter after the number is a variable, and so there is no value.
    """
    text = _STYLE.sub(lambda styled: f" {styled[1]} ", _DECORATION.sub("", answer))
    text = _FRACTION.sub(lambda match: f" {match[1] or match[2]}/{match[3] or match[4]}", text)
    if not (match := _NUMBER.fullmatch(re.sub(r"\\[,;: ]|~|\s", " ", text).strip())):
        return None
    unit, scale = match["unit"] or "", (match["scale"] or "").lower()
    if not letters_are_units and (scale == "k" or (unit and not re.match(r" +\w\w", unit))):
        return None
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        value = Fraction(re.sub(r"[^\d.]", "", match["digits"])) * Fraction(10) ** int(match["exponent"] or 0)
    return value * _SCALES.get(scale, 1) * (-1 if match["sign"] == "-" else 1)


def _unstyled(text: str) -> str:
    """The text without Markdown's emphasis, tags and GSM8K's calculator notes, and with plain signs."""

    def plain(emphasis: re.Match[str]) -> str:
        inner = _EMPHASIS.sub(plain, emphasis[2])
        return re.sub(r"(?=[-+$\\]*\.?\d)", _BOLD, inner, count=1) if _BOLD not in inner else inner

    text = _NOTE_OR_TAG.sub("", text.translate(_SPELLINGS).replace("<answer>", "\nFinal answer: "))
    text = _LATEX_THOUSANDS.sub("", re.sub(r"(?i)\b(?:negative|(?<!\d )minus) (?=\$?\d)", "-", text))
    return _EMPHASIS.sub(plain, text)


def _boxes(text: str) -> Iterator[tuple[int, str]]:
    """Where each box ends, and what it holds. Boxes side by side are one answer, which lists them."""
    listed: list[str] = []
    end = 0
    for box in [*_BOX.finditer(text)][-_TRIED:]:
        rest, start = text[box.end() :][:_LONGEST], end
        if not (length := _group_length(rest) if rest.startswith("{") else len(re.split(r"[$\n]", rest)[0])):
            continue
        end = box.end() + length
        if answer := _latex(rest[1 : length - 1] if rest.startswith("{") else rest[:length]):
            beside = start <= box.start() and _BETWEEN_BOXES.fullmatch(text, start, box.start())
            listed = [*listed, answer] if beside else [answer]
            yield end, ", ".join(dict.fromkeys(listed))


def _group_length(text: str) -> int:
    """The length of the group in braces that a text starts with, or 0 if it is never closed."""
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.end()
    return 0


def _after(marker: re.Match[str], has_box: bool) -> str | None:
    """The answer that a marker announces. A heading, or a mere mention of an answer, announces none."""
    rest = marker.string[marker.end() :][:_LONGEST]
    if marker["hashes"] and re.match(rf" *{_BOLD}?\d+[.):] +\S.*\n+ *\S", rest):  # A numbered heading.
        return None
    filler = _FILLER.match(rest)
    assert filler
    rest = rest[filler.end() :]
    sentence = _split(_SENTENCE_END, rest)[0]
    if _BOX.search(sentence):
        return None
    first, *others = _split(_PROSE, sentence)
    is_last = not re.search(r"\d", rest[len(sentence) :])
    if leading := _value(first):
        is_working = "=" in sentence and not (marker["sure"] or is_last)
        if is_working or (marker["hashes"] and others and "\n" in rest.strip()):
            return None
        return _main_value(sentence) if "=" in "".join(others) and "(" not in first else leading
    if marker["hashes"] and (_main_value(sentence) or "\n" in rest.strip()):
        return None
    if ":" in filler[0] and (marker["sure"] or is_last) and (value := _main_value(sentence)):
        return value
    is_a_word = is_last and not has_box and not re.search(r"\d|[a-z]{2} [a-z]{2}", sentence)
    return _latex(sentence) if is_a_word else None


def _main_value(sentence: str) -> str | None:
    """A sentence's last emphasized value, or else its last equation, or else its last value."""
    values = list(filter(_value, _split(_PROSE, _ASIDE.sub("; ", sentence))))
    emphasized, equations = ([value for value in values if sign in value] for sign in (_BOLD, "="))
    ends_in_equation = equations and not re.search(
        r"\b(?:so|is|are|then|thus)\b", sentence.rpartition("=")[2]
    )
    return _value((emphasized or (equations if ends_in_equation else values))[-1]) if values else None


def _value(stretch: str) -> str | None:
    """A stretch between the words of a sentence as LaTeX, if it has a number or a formula."""
    trimmed = re.sub(r"^(?:[\s,=]|and\b|or\b)+|(?:[\s,/]|(?<!\\)\(|\b(?:and|or|times))++$", "", stretch)
    return _latex(trimmed) if re.search(r"\d|\\[A-Za-z]|\$.+\$|\\\(", trimmed) else None


def _latex(text: str) -> str | None:
    return _DELIMITER.sub("", text).strip().removesuffix(".").strip() or None


def _split(pattern: re.Pattern[str], text: str) -> list[str]:
    """Splits where the pattern's group `cut` matches. Its other branches match what must stay whole."""
    cuts = [edge for match in pattern.finditer(text) if match["cut"] for edge in match.span()]
    edges = [0, *cuts, len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
