"""Reads tool calls in the syntax that a chat template writes them in, as its probes show."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from lm_assets.data.tokenizing.chat_template import probe_call
from lm_assets.inference.argument_types import typed_argument

FIRST, _SECOND, _KEY, _KEY_2, _TEXT, _TEXT_2 = (f"Zq7{letter}7qZ" for letter in "fgkltu")
_NUMBER, _NUMBER_2 = 70707, 80808
_NAME = r"[\w.:/-]+"
_PIECES = re.compile(rf"(?P<varies>{FIRST}|{_SECOND}|call0000\d)|\w+|\S")
_QUOTED = r"""(?P<double>"(?:[^"\\]|\\.)*")|(?P<single>'(?:[^'\\]|\\.)*')"""
_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _pattern(piece: str) -> str:
    """A regex for a piece of the syntax. Its inside may be spaced otherwise, but not its edges."""
    inner = r"\s*".join(_NAME if m["varies"] else re.escape(m[0]) for m in _PIECES.finditer(piece))
    before, after = piece[: len(piece) - len(piece.lstrip())], piece[len(piece.rstrip()) :] if inner else ""
    return f"(?:{re.escape(before)})?{inner}(?:{re.escape(after)})?"


def first_tag(marker: str) -> str:
    """A marker up to its first `>`, `]`, colon or line break. This much must be written exactly."""
    return re.split(r"(?<=[>\]:])|\n", marker.strip())[0]


def is_readable_name(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name))


def _between(text: str, start: object, end: object = None) -> str:
    after = text.partition(str(start))[2]
    return after if end is None else after.partition(str(end))[0]


class Endings(NamedTuple):
    """What follows a call's arguments: up to the reply's end, or up to another call's name, if one may."""

    last: str
    another: str


class Tags(NamedTuple):
    """The text around arguments that stand between tags, where a string is as it is and all else is JSON."""

    before_text: str
    before_value: str
    closing: str
    separator: str
    """Between one argument's `closing` and the next one's key."""


class Spelling(NamedTuple):
    """The exact text of a call around its arguments, for a grammar. FIRST stands for the call's name."""

    opening: str
    endings: Endings
    empty: Endings = Endings("", "")
    """What follows the name where there are no arguments between `tags`."""
    tags: Tags | None = None
    sorts_keys: bool = False


def _closing(endings: Endings) -> str:
    """A regex for the end of a call. The group `another` matches where a further call follows."""
    last, another = endings
    ending = _pattern(last) if last.strip() else r"\s*\Z"
    return f"(?:(?P<another>{_pattern(another) if another else '(?!)'})(?={_NAME})|{ending})"


@dataclass(frozen=True)
class _Object:
    """Arguments as one JSON object."""

    opening: str
    closing: str

    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, Any], re.Match[str]]:
        if opened := re.compile(rf"{self.opening}\s*(?=\{{)").match(text, at):
            arguments, end = _JSON.raw_decode(text, opened.end())
            if closed := re.compile(rf"\s*{self.closing}").match(text, end):
                return arguments, closed
        raise ValueError


@dataclass(frozen=True)
class _Pairs:
    """Arguments as keys and values between markers: XML, a Python call and the like."""

    empty: str
    """All that follows the name of a call without arguments."""
    opening: str
    before_text: str
    before_value: str
    """What precedes a value that is no string. If it equals `before_text`, the tool's schema decides."""
    quote: str
    escapes: bool
    separator: str
    closing: str

    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, Any], re.Match[str]]:
        key = rf"(?P<key>[\w.$@-]+)(?:(?P<text>{self.before_text})|{self.before_value})"
        if not (match := re.compile(self.opening + key).match(text, at)):
            if closed := re.compile(self.empty).match(text, at):
                return {}, closed
            raise ValueError
        arguments = {}
        while match["key"]:
            name, start, quoted = match["key"], match.end(), match["text"] is not None
            ending = rf"{re.escape(self.quote) if quoted else ''}(?:{self.separator}{key}|{self.closing})"
            for match in re.compile(ending).finditer(text, start):
                with suppress(ValueError, SyntaxError):  # What looked like its end lies within the value.
                    arguments[name] = self._value(text[start : match.start()], quoted, name, schema)
                    break
            else:
                raise ValueError
        return arguments, match

    def _value(self, written: str, quoted: bool, name: str, schema: Any) -> Any:
        if self.before_text == self.before_value:
            with suppress(ValueError, SyntaxError):
                return typed_argument(schema, name, written, self._literal(written))
            return written
        if quoted and not self.escapes:
            return written
        return self._literal(self.quote + written + self.quote if quoted else written)

    def _literal(self, written: str) -> Any:
        """Parses a literal of JSON or of Python, or one with bare keys and the template's quotes."""

        def as_json(match: re.Match[str]) -> str:
            if match["double"]:
                return match[0]
            if match["single"]:
                return json.dumps(ast.literal_eval(match[0].replace("\n", "\\n")))
            return _WORDS[match[0]] if match["word"] else json.dumps(match["quoted"] or match["key"] or "")

        quote = re.escape(self.quote) if len(self.quote) > 1 else "(?!)"
        parts = rf"{quote}(?P<quoted>.*?){quote}|{_QUOTED}|(?P<key>[\w-]+)(?=:)|(?P<word>True|False|None)"
        return _JSON.decode(re.sub(parts, as_json, written, flags=re.DOTALL))


@dataclass(frozen=True)
class CallSyntax:
    before_name: str
    """All of a reply up to the name of its first call."""
    after_name: str
    """What follows that name whatever the arguments are. It may hold the name again, as FIRST."""
    arguments: _Object | _Pairs
    spelling: Spelling

    @property
    def is_json(self) -> bool:
        return isinstance(self.arguments, _Object)

    @classmethod
    def of(cls, reply: Callable[[list[dict[str, Any]]], str]) -> "CallSyntax | None":
        """Works out the syntax from probes. `reply` renders some calls as training does, or gives nothing."""

        def written(arguments: dict[str, Any], twice: bool = False) -> str:
            second = [probe_call(_SECOND, arguments, 1)] if twice else []
            return reply([probe_call(FIRST, arguments), *second])

        def endings(arguments: dict[str, Any], last: object) -> Endings:
            two = written(arguments, twice=True)
            another = _between(two, last, _SECOND) if _SECOND in two else ""
            return Endings(_between(written(arguments), last), another)

        pair = {_KEY: _NUMBER, _KEY_2: _NUMBER_2}
        numbers, texts = written(pair), written({_KEY: f"{_TEXT}\\", _KEY_2: _TEXT_2})
        before, _, after = numbers.partition(FIRST)
        if str(_NUMBER_2) not in after:
            return None
        sorts = written(dict(reversed(pair.items()))) == numbers
        shared = commonprefix([after, _between(written({}), FIRST)]).rstrip(" {(<")  # noqa: RUF071
        if as_json := re.search(rf'\{{\s*"{_KEY}":\s*{_NUMBER},[^}}]*\}}', after):
            spelling = Spelling(after[: as_json.start()], endings(pair, as_json[0]), sorts_keys=sorts)
            return cls(
                before, shared, _Object(_pattern(spelling.opening), _closing(spelling.endings)), spelling
            )
        separator, after_text = _between(after, _NUMBER, _KEY_2), _between(texts, _TEXT, _KEY_2)
        before_text, before_value = _between(texts, _KEY, _TEXT), _between(after, _KEY, _NUMBER)
        spelling = Spelling(
            after.partition(_KEY)[0], endings(pair, _NUMBER_2), endings({}, FIRST), sorts_keys=sorts
        )
        pairs = _Pairs(
            _closing(spelling.empty),
            _pattern(spelling.opening),
            _pattern(before_text),
            _pattern(before_value),
            after_text.lstrip("\\").removesuffix(separator),
            after_text.startswith("\\\\"),
            _pattern(separator),
            _closing(spelling.endings),
        )
        closing = separator[: separator.find(">") + 1]
        if closing and not (pairs.quote or pairs.escapes) and spelling.endings.last.startswith(closing):
            spelling = spelling._replace(
                endings=Endings(*(text.removeprefix(closing) for text in spelling.endings)),
                tags=Tags(before_text, before_value, closing, separator.removeprefix(closing)),
            )
        return cls(before, shared, pairs, spelling)

    def opening(self, name: str | None) -> str:
        """The start of a reply that calls this function, or any."""
        return self.before_name + (name + self.after_name.replace(FIRST, name) if name else "")

    def read(self, text: str, markers: set[str], tools: list[Any]) -> tuple[str, list[Call]]:
        """The text around the calls, and the calls. One of `markers` comes before a first call's name."""
        calls: list[Call] = []
        around, at = "", 0
        parted = (marker.partition(first_tag(marker)) for marker in sorted(markers))
        starts = "|".join(rf"{re.escape(tag)}\s*{_pattern(rest)}" for _, tag, rest in parted)
        for start in re.finditer(starts, text):
            with suppress(ValueError, RecursionError):  # An incomplete call stays text.
                if start.start() >= at:
                    run, end = self._run(text, start.end(), tools)
                    around, at, calls = around + text[at : start.start()], end, calls + run
        return around + text[at:], calls

    def _run(self, text: str, at: int, tools: list[Any]) -> tuple[list[Call], int]:
        calls = []
        while name := re.compile(_NAME).match(text, at):
            arguments, closed = self.arguments.read(text, name.end(), _parameters(tools, name[0]))
            calls.append(Call(name[0], arguments))
            at = closed.end()
            if closed["another"] is None:
                return calls, at
        raise ValueError


def _parameters(tools: list[Any], name: str) -> Any:
    """The JSON Schema of a function's parameters, if it is among the tools."""
    functions = (tool["function"] for tool in tools)
    return next((function.get("parameters") for function in functions if function.get("name") == name), None)
