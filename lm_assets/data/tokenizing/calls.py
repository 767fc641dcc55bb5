"""Converts tool calls to the form that a chat template takes, which is found by probing it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import FUNCTION, STAND_IN, ChatTemplate, probe_call

Numbered = list[tuple[int, Message]]
"""Messages, each with the number that it has in its row."""


@dataclass(frozen=True)
class CallFormat:
    arguments: Literal["as written", "objects", "text"]
    one_per_turn: bool

    @classmethod
    def of(cls, template: ChatTemplate) -> "CallFormat":
        def probe(arguments: Any, *names: str) -> str:
            calls = [probe_call(name, arguments, number) for number, name in enumerate(names)]
            return "".join(template.probe({"role": "assistant", "content": "", "tool_calls": calls}).split())

        value = {"key": STAND_IN}
        as_object, as_text = probe(value, FUNCTION), probe(json.dumps(value), FUNCTION)
        form: Literal["as written", "objects", "text"] = "objects"
        if as_object.replace("'", '"') == as_text.replace("'", '"'):
            form = "as written"
        elif STAND_IN in as_text and STAND_IN not in as_object:
            form = "text"
        both = probe(json.dumps(value) if form == "text" else value, FUNCTION, f"{FUNCTION}2")
        return cls(form, FUNCTION in as_object + as_text and f"{FUNCTION}2" not in both)

    def adapted(self, messages: Numbered) -> Numbered:
        messages = [
            (number, m | {"tool_calls": [*map(self._call, m["tool_calls"])]} if m.get("tool_calls") else m)
            for number, m in messages
        ]
        return list(_one_per_turn(messages)) if self.one_per_turn else messages

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = function.get("arguments")
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            arguments = "{}" if arguments is not None else {}
        if self.arguments == "text" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif self.arguments == "objects" and isinstance(arguments, str):
            try:
                arguments = json.loads(arguments, strict=False)
            except (ValueError, RecursionError):
                raise BadRow(f"the arguments of `{function['name']}` are not JSON", "mend them") from None
        return call | {"function": function | {"arguments": arguments}}


def _one_per_turn(messages: Numbered) -> Iterator[tuple[int, Message]]:
    """Splits parallel calls into one turn each, followed by its result if every call has one."""
    at = 0
    while at < len(messages):
        number, message = messages[at]
        at += 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield number, message
            continue
        results = list(takewhile(lambda turn: turn[1]["role"] == "tool", messages[at : at + len(calls) + 1]))
        results = results if len(results) == len(calls) else []
        by_id = {result[1].get("tool_call_id"): result for result in results}
        if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
            results = [by_id[call.get("id")] for call in calls]
        bare = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        for place, call in enumerate(calls):
            yield number, (bare if place else message) | {"tool_calls": [call]}
            yield from results[place : place + 1]
        at += len(results)
