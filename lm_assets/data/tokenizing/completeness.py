"""Finds what a chat template leaves out of a row, and removes what `data.allow_dropping` allows."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.inline_thoughts import CLOSE, OPEN, inline, thought_and_answer, without_thought
from lm_assets.data.records.record import IMAGE_MARK, Message
from lm_assets.data.tokenizing.calls import Numbered
from lm_assets.data.tokenizing.chat_template import probe_call, probe_tool

KINDS = {
    "reasoning": "reasoning",
    "system": "system message",
    "tools": "tool definitions",
    "call_text": "text beside a tool call",
    "tool_results": "tool results",
    "tool_calls": "tool calls",
}
"""The values of `data.allow_dropping`, each with what it names."""

Shape = tuple[tuple[str, bool, int, int], ...]
"""Each message's role, whether it has text, its thought (1: in a field, 2: in tags), and its calls."""

_WORD = re.compile(r"[^\W_]+")


class ContentLost(BadRow):
    def __init__(self, kind: str, why: str = "") -> None:
        """`kind` is a key of KINDS, or a description of content that cannot be dropped."""
        self.kind = kind
        allowing = f"`data.allow_dropping: [{kind}]`, or " if kind in KINDS else ""
        super().__init__(
            f"the chat template leaves out its {KINDS.get(kind, kind)}{why and f' ({why})'}",
            f"set {allowing}`data.template` to one that has a place for that, such as `default`",
        )


def contains(text: str, piece: str) -> bool:
    """Whether the piece is in the text, however the template trims, quotes or indents it."""
    piece = piece.strip()
    if text.rfind(piece) >= 0 or json.dumps(piece)[1:-1] in text:
        return True
    words, at, text = _WORD.findall(piece.casefold()), 0, text.casefold()
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return bool(words) or json.dumps(piece, ensure_ascii=False)[1:-1] in text or repr(piece)[1:-1] in text


def check_message(text: str, message: Message) -> None:
    """Raises unless the text holds the message. Reasoning is not checked, since a prompt may omit it."""
    role, calls = message["role"], message.get("tool_calls") or ()
    for call in calls:
        function = call["function"]
        if not (contains(text, str(function["name"])) and _contains_arguments(text, function["arguments"])):
            raise ContentLost("tool_calls")
    pieces = message["content"].split(IMAGE_MARK) if "images" in message else [thought_and_answer(message)[1]]
    if not all(contains(text, piece) for piece in pieces):
        named = {"system": "system", "tool": "tool_results"}
        raise ContentLost("call_text" if calls else named.get(role, f"{role}'s text, or a part of it"))


def check_tools(text: str, tools: list[Any]) -> None:
    for function in (tool.get("function", tool) for tool in tools):
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        names = list(properties) if isinstance(properties, dict) else []
        pieces = [function.get("name"), function.get("description"), *names]
        if not all(contains(text, piece) for piece in pieces if isinstance(piece, str)):
            raise ContentLost("tools")


def _contains_arguments(text: str, arguments: Any) -> bool:
    if isinstance(arguments, str):
        if arguments.strip() in text:
            return True
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments, strict=False)
    return all(contains(text, piece) for piece in _leaves(arguments))


def _leaves(value: Any) -> Iterator[str]:
    """A JSON value's keys, texts and numbers. Templates spell true, false and null in many ways."""
    if isinstance(value, dict):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def shape_of(messages: list[Message]) -> Shape:
    return tuple(map(_shape, messages))


def _shape(message: Message) -> tuple[str, bool, int, int]:
    text, thought = message["content"], int(bool(message.get("reasoning_content")))
    if parts := inline(message):
        text, thought = text[parts[1]], 2
    return message["role"], bool(text.strip()), thought, len(message.get("tool_calls") or ())


def probe_conversation(shape: Shape, tools: int) -> tuple[list[Message], list[Any] | None]:
    """A conversation of this shape whose texts are all unique, so that none can be found by chance."""
    messages: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for at, (role, text, thought, calls) in enumerate(shape):
        message: Message = {"role": role, "content": f"Zq7text{at}Z" if text else ""}
        if thought == 1:
            message["reasoning_content"] = f"Zq7thought{at}Z"
        elif thought:
            message["content"] = f"{OPEN}\nZq7thought{at}Z\n{CLOSE}\n\n{message['content']}"
        if calls:
            names = [f"Zq7call{at}n{n}Z" for n in range(calls)]
            waiting = [
                probe_call(name, {"key": f"Zq7{name[4:]}"}, at * 16 + n) for n, name in enumerate(names)
            ]
            message["tool_calls"] = waiting[:]
        elif role == "tool" and waiting:
            message["tool_call_id"] = waiting.pop(0)["id"]
        messages.append(message)
    return messages, [probe_tool(f"Zq7tool{n}Z") for n in range(tools)] or None


def without(kinds: frozenset[str], messages: Numbered, tools: Any) -> tuple[Numbered, Any]:
    roles = {"system": "system" in kinds, "tool": "tool_results" in kinds}
    kept = []
    for number, message in messages:
        if "reasoning" in kinds:
            message = without_thought(message)
        if message.get("tool_calls") and "tool_calls" in kinds:
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            if not thought_and_answer(message)[1].strip():
                continue
        elif message.get("tool_calls") and "call_text" in kinds:
            parts = inline(message)
            message = message | {"content": message["content"][: parts[1].start] if parts else ""}
        if not roles.get(message["role"]):
            kept.append((number, message))
    return kept, None if "tools" in kinds else tools
