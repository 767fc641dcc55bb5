"""Parses the YAML that a user wrote, in a file or on the command line, within limits on what it may cost."""

import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.tokens import ScalarToken

from lm_assets.recipe.spelling import KeyFault

MAX_VALUES = 500_000
MAX_DEPTH = 50
_MOST_DIGITS = 1000
NOT_YAML = (YAMLError, ValueError, RecursionError)
"""What the parser raises on bad text."""

_NO_BREAK = "\u00a0\u2007\u202f"
_ODD_SPACE = f"[{_NO_BREAK}\u1680\u2000-\u200b\u205f\u2060\u3000]"
# In the indentation, or after a key's colon or a list's dash. Text pasted from a web page often has them.
_WHERE_A_SPACE_BELONGS = re.compile(
    rf"^ *(?P<indent>{_ODD_SPACE})"
    rf"|(?:^ *(?:- +)*|[{{\[,] *)(?P<key>(?:[\w.-]+|\"[\w.-]+\") *:|-)(?:{_ODD_SPACE}| +[{_NO_BREAK}])"
)


def load_yaml(content: bytes, constructor: type[SafeConstructor] = SafeConstructor) -> Any:
    """Raises `KeyFault` on YAML that no recipe could be, and one of `NOT_YAML` on other bad text."""
    _check_spaces(content.decode("utf-8-sig", errors="replace"))
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = constructor
    if (root := yaml.compose(content)) is None:
        return None
    size, depth = _measure(root, {})
    if size > MAX_VALUES:
        raise KeyFault(
            "", f"its aliases expand to more than the limit of {MAX_VALUES:,} values; write fewer."
        )
    if depth > MAX_DEPTH:
        raise KeyFault("", f"is nested more than {MAX_DEPTH} levels deep; write fewer.")
    try:
        return yaml.constructor.construct_document(root)
    except (LookupError, AssertionError, AttributeError, TypeError, OverflowError):
        raise KeyFault("", "has a value that does not suit its `!!` tag; remove the tag.") from None


def _measure(node: Any, known: dict[int, tuple[float, float]]) -> tuple[float, float]:
    """A node's count of values and its depth, once aliases are written out. A long text counts as several."""
    if isinstance(node, ScalarNode):
        if str(node.tag).endswith(":int") and len(node.value) > _MOST_DIGITS:
            raise KeyFault(f"line {node.start_mark.line + 1}", "has too large a number.")
        return 1 + len(node.value) // 100, 0
    if id(node) not in known:
        known[id(node)] = math.inf, math.inf  # It stays so for one that holds itself.
        inner = node.value
        if isinstance(node, MappingNode):
            for key in (key for key, _ in inner if not isinstance(key, ScalarNode)):
                raise KeyFault(
                    f"line {key.start_mark.line + 1}",
                    "a key must be a name, not a list or a mapping; quote a text that starts with [ or {.",
                )
            inner = [part for pair in inner for part in pair]
        sizes, depths = zip((0, 0), *(_measure(part, known) for part in inner), strict=True)
        known[id(node)] = 1 + sum(sizes), 1 + max(depths)
    return known[id(node)]


def _check_spaces(text: str) -> None:
    """Refuses a character that looks like a space where YAML needs a real one. Within a value it is text."""
    if not re.search(_ODD_SPACE, text):
        return
    within_scalar = bytearray(len(text))
    with suppress(YAMLError):
        for token in YAML(typ="safe", pure=True).scan(text):
            if isinstance(token, ScalarToken):
                start, end = token.start_mark.index + 1, token.end_mark.index
                within_scalar[start:end] = b"\1" * (end - start)
    offset = 0
    for number, line in enumerate(text.split("\n"), 1):
        for match in _WHERE_A_SPACE_BELONGS.finditer(re.split(r"(?:^| )#", line, maxsplit=1)[0]):
            if not within_scalar[offset + match.start(match.lastgroup or 0)]:
                space, place = match[0][-1], f"after `{match['key']}`" if match["key"] else "at its start"
                raise KeyFault(
                    f"line {number}",
                    f"has a {unicodedata.name(space).lower()} (U+{ord(space):04X}) {place}, which YAML "
                    "takes for a letter; type an ordinary space in its place.",
                )
        offset += len(line) + 1
