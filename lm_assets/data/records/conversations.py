"""Normalizes messages from any provider's format to the one form that is tokenized.

A message has a `role` and a `content`, and may have `reasoning_content` and `tool_calls`. What is not to be
learned is marked by `weight: 0`, by `untrained` spans of the content, or by `untrained_reasoning`. Any other
key is passed on to the template. `data/images/rows.py` adds a message's `images` afterwards.
"""

from typing import Any

from lm_assets.data import limits
from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags, tools
from lm_assets.data.records.parts import Parts, read_parts
from lm_assets.data.records.record import Message, Record, as_structure, as_text

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bot model ai bing bard "
        "function_call tool_call reasoning thinking",
        "tool": "tool function observation function_response ipython tool_response tool_result",
    }.items()
    for alias in aliases.split()
}
_CALLERS, _THINKERS = ("function_call", "tool_call"), ("reasoning", "thinking")
_ITEMS = {"function_call": "tool_call", "reasoning": "assistant", "function_call_output": "tool"}
"""The roles of the Responses API's items, which have none."""
_UNDERSTOOD = flags.ON_A_TURN | {
    *("role", "content", "tool_calls", "name", "tool_call_id", "instruction", "input", "channel"),
    *("untrained", "untrained_reasoning"),
}


def is_turn(value: Any, replying: bool = False) -> bool:
    """Whether it is a message, or with `replying` the assistant's. Other objects may have a `role` too."""
    if not isinstance(value, dict) or not value.keys() & {"content", "value", "parts", "tool_calls"}:
        return False
    role = str(value.get("role") or value.get("from")).strip().lower()
    return _ROLES.get(role) == "assistant" and role not in _CALLERS if replying else role in _ROLES


class EmptyReply(BadRow):
    """Among preferences, such a row is counted and left out."""


def conversation(turns: Any, system: str, definitions: Any, unused: set[str]) -> Record:
    """Builds a record from raw messages. Keys that are passed on to the template are added to `unused`."""
    turns = as_structure(turns, "messages")
    if not isinstance(turns, list):
        raise BadRow("its messages are not a list", "write them as [{role, content}, ...]")
    if len(turns) > limits.MESSAGES:
        raise BadRow(f"has more than the limit of {limits.MESSAGES:,} messages", "split it")
    reader = _Reader(unused)
    for number, turn in enumerate(turns, 1):
        reader.add(turn, f"message {number}")
    messages, hashed = reader.finished()
    if system.strip() and messages[0]["role"] != "system":
        first = [{"role": "system", "content": system}]
        messages, hashed = first + messages, first + hashed
    elif system.strip() not in ("", messages[0]["content"].strip()):
        raise BadRow(
            "has a system message, and another in a field of its own",
            "keep one, or add `columns: {ignore: [system]}` to the source",
            {"ignore": "system"},
        )
    return Record(messages=messages, tools=tools.definitions(definitions), hashed=hashed)


class _Reader:
    def __init__(self, unused: set[str]) -> None:
        self.unused = unused
        self.messages: list[Message] = []
        self.hashed: list[Message] = []
        self._thought: Message | None = None
        """Reasoning that came as a separate message, and belongs to the next reply."""

    def add(self, turn: Any, where: str) -> None:
        if not isinstance(turn, dict):
            raise BadRow(f"{where} is not an object", "write it as {role, content}")
        rest = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
        if "role" not in rest and str(rest.get("type")) in _ITEMS:
            rest = {"role": _ITEMS[rest["type"]], "content": [turn]}
        speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
        if speaker not in _ROLES:
            raise BadRow(f"{where} has the role `{speaker}`", "use system, user, assistant or tool")
        content = next((rest.pop(key) for key in ("content", "value", "text", "parts") if key in rest), None)
        parts = _parts(speaker, content, rest, where)
        message, hashed = _message(_ROLES[speaker], parts, rest, where)
        if unknown := message.keys() - _UNDERSTOOD:
            self.unused.update(f"messages[].{key}" for key in unknown)
        if message["role"] != "assistant" and hashed is not message and "weight" not in message:
            self.unused.update(f"messages[].{key} of a prompt" for key in flags.TURN_FLAGS if key in turn)
        for result in parts.results:
            self._add_result(result | ({"weight": 0} if "weight" in message else {}))
        has_content = message["content"].strip() or "tool_calls" in message
        if message["role"] != "assistant":
            if content is None and not has_content:
                raise BadRow(f"{where} has no `content`", "add it")
            if has_content or not parts.results:
                self._append(message, hashed)
        elif not has_content and "reasoning_content" in message and not self._thought:
            self._thought = message
        elif not has_content and "weight" not in message:
            raise EmptyReply(f"the reply in {where} is empty", "write one or remove the row")
        elif speaker == "tool_call" and self._follows_a_reply(message):
            self.messages[-1]["tool_calls"] = self.messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            self._append(message, hashed)

    def finished(self) -> tuple[list[Message], list[Message]]:
        if self._thought:
            raise BadRow("has reasoning with no reply after it", "write one or remove the row")
        if not any(message["role"] == "assistant" for message in self.messages):
            raise BadRow("has no assistant turn", "add a reply or remove the row")
        return self.messages, self.hashed

    def _follows_a_reply(self, calling: Message) -> bool:
        last = self.messages[-1] if self.messages and not self._thought else {}
        return last.get("role") == "assistant" and last.get("weight") == calling.get("weight")

    def _append(self, message: Message, hashed: Message) -> None:
        if thought := self._thought:
            if message["role"] != "assistant" or "reasoning_content" in message:
                raise BadRow("has reasoning with no reply after it", "write one or remove the row")
            untrained = "weight" in thought or "untrained_reasoning" in thought
            message["reasoning_content"], self._thought = thought["reasoning_content"], None
            message |= {"untrained_reasoning": True} if untrained else {}
        self.messages.append(message)
        self.hashed.append(hashed)

    def _add_result(self, result: Message) -> None:
        """Appends a tool result, with the matching call's name, since some templates show that."""
        reply = next((m for m in reversed(self.messages) if m["role"] == "assistant"), {})
        for call in reply.get("tool_calls", ()) if "tool_call_id" in result else ():
            if call.get("id") == result["tool_call_id"]:
                result.setdefault("name", call["function"]["name"])
        self.unused.update(f"messages[].{key}" for key in result.keys() - _UNDERSTOOD)
        self._append(result, result)


def _parts(speaker: str, content: Any, rest: dict[str, Any], where: str) -> Parts:
    typed = isinstance(content, list) and (speaker not in _CALLERS or _are_typed(content))
    if typed and not (_ROLES[speaker] == "tool" and not _are_typed(content)):
        parts = read_parts(content, where)
    elif speaker in _CALLERS:
        parts = Parts(calls=tools.calls(content, where))
    elif _ROLES[speaker] == "tool" and isinstance(content, dict | list):
        parts = read_parts([{"type": "tool_result", "response": content}], where)
        parts = Parts(parts.results[0]["content"])
    else:
        parts = Parts(as_text(rest.get("refusal") if content is None else content, "content"))
    if written := rest.pop("tool_calls", None) or rest.pop("function_call", None):
        parts.calls += [call for call in tools.calls(written, where) if call not in parts.calls or not typed]
    if speaker in _THINKERS or (rest.get("channel") == "analysis" and not parts.calls):
        parts.text, parts.reasoning = "", parts.reasoning + parts.text
    return parts


def _are_typed(content: list[Any]) -> bool:
    """Whether a list holds content parts, and not tool calls or the data that a tool returned."""
    keys = {"type", "text", "functionResponse", "function_response", "toolResult"}
    return all(
        isinstance(part, str)
        or (isinstance(part, dict) and keys & part.keys() and part.get("type") != "function")
        for part in content
    )


def _message(role: str, parts: Parts, rest: dict[str, Any], where: str) -> tuple[Message, Message]:
    """The normalized message, and the form in which it goes into the record's hash.

    Stored records are matched to shards and to each other by that hash, so the hashed form is fixed.
    """
    message = {"role": role, "content": parts.text, **rest}
    if parts.calls:
        message["tool_calls"] = parts.calls
    if (
        flags.ON_A_TURN.isdisjoint(rest)
        and parts.flags.keys() <= {"text"}
        and not (parts.untrained or parts.reasoning)
    ):
        return message, message
    hashed = {key: value for key, value in message.items() if key not in ("weight", "train")}
    message = {key: value for key, value in message.items() if key not in flags.ON_A_TURN}
    if media := next((key for key in flags.MEDIA if rest.get(key)), None):
        raise BadRow(f"{where} has `{media}`, which is not text and cannot be read here", "remove the row")
    traces = [parts.reasoning, *(as_text(rest[key], key) for key in flags.REASONING if rest.get(key))]
    if len(traces := list(dict.fromkeys(trace for trace in traces if trace.strip()))) > 1:
        raise BadRow(f"{where} has two different reasoning traces", "keep one")
    if traces and role != "assistant":
        raise BadRow(f"{where} has reasoning, which only a reply may have", "move or remove it")
    marks: Message = {"reasoning_content": traces[0]} if traces else {}
    marks |= _untrained(parts, rest, where)
    hashed |= {key: value for key, value in marks.items() if key != "reasoning_content" or parts.reasoning}
    if role != "assistant":
        hashed.pop("weight", None)
    return message | marks, hashed


def _untrained(parts: Parts, rest: dict[str, Any], where: str) -> Message:
    trained = {flag for kind in ("text", "reasoning", "call") for flag in parts.flags.get(kind, ())}
    if flags.is_trained(rest, where) is False or trained == {False}:
        return {"weight": 0}
    if False in parts.flags.get("call", ()) or len(parts.flags.get("reasoning", ())) > 1:
        raise BadRow(
            f"{where} keeps a call, or a piece of its reasoning, from training", "flag the whole message"
        )
    spans = parts.untrained
    if detail := rest.get("train_detail"):
        spans = flags.untrained_spans(detail, len(parts.text), where)
    marks: Message = {"untrained": spans} if spans else {}
    return marks | ({"untrained_reasoning": True} if False in parts.flags.get("reasoning", ()) else {})
