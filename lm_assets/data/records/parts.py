"""Reads a message's typed parts, as OpenAI, Anthropic, Gemini, Bedrock and LLaMA-Factory write them."""

import json
from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import tools
from lm_assets.data.records.flags import is_trained
from lm_assets.data.records.record import Message, as_text

_KINDS = {
    spelling: kind
    for kind, spellings in {
        "text": "text input_text output_text refusal",
        "reasoning": "thinking reasoning reasoning_text summary_text think thought reasoningcontent",
        "call": "tool_call tool_use function_call functioncall tooluse",
        "result": "tool_result tool_response function_response functionresponse toolresult "
        "function_call_output",
        "hint": "cachepoint",
    }.items()
    for spelling in spellings.split()
}
_ORDER = ("reasoning", "text", "call")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Tool results, each of which becomes a separate message."""
    untrained: list[list[int]] = field(default_factory=list)
    flags: dict[str, set[bool]] = field(default_factory=dict)
    """For each kind of part: whether those of that kind are trained."""


def read_parts(written: list[Any], where: str) -> Parts:
    parts, reached = Parts(), 0
    for part in written:
        kind, body = _kind(part, where)
        trained = not isinstance(part, dict) or is_trained(part, f"a part of {where}") is not False
        parts.flags.setdefault(kind, set()).add(trained)
        if kind == "result":
            parts.results.append(_result(body, where) | ({} if trained else {"weight": 0}))
        if kind not in _ORDER:
            continue
        text = "" if kind == "call" else _text(body, where)
        if _ORDER.index(kind) < reached and text.strip():
            raise BadRow(
                f"{where} has {kind} after its {'tool call' if reached == 2 else 'text'}, which a chat "
                "template would move",
                "split it into two messages",
            )
        reached = max(reached, _ORDER.index(kind)) if kind == "call" or text.strip() else reached
        if kind == "call":
            parts.calls += _calls(body, where)
        elif kind == "reasoning":
            parts.reasoning = "\n\n".join(filter(None, (parts.reasoning, text)))
        else:
            parts.untrained += [] if trained or not text else [[len(parts.text), len(parts.text) + len(text)]]
            parts.text += text
    return parts


def plain_text(content: Any, name: str) -> str:
    """The text of a system message or tool result, given as text, parts, or Gemini's object of parts."""
    content = content.get("parts", content) if isinstance(content, dict) else content
    if not isinstance(content, list):
        return as_text(content, name)
    parts = read_parts(content, f"`{name}`")
    if parts.reasoning or parts.calls or parts.results:
        raise BadRow(f"`{name}` has a part that is not text", "remove it")
    return parts.text


def _kind(part: Any, where: str) -> tuple[str, Any]:
    """A part's kind, and the object or text that holds its content."""
    if isinstance(part, str):
        return "text", part
    if isinstance(part, dict):
        if kind := _KINDS.get(named := str(part.get("type", "")).lower()):
            inner = part.get(named)
            return kind, inner if isinstance(inner, dict | list) else part
        kinds = {key: _KINDS.get(str(key).lower()) for key, value in part.items() if value is not None}
        for key, kind in kinds.items() if not named else ():
            if kind and key != "thought":
                return "reasoning" if part.get("thought") is True else kind, part[key]
        if isinstance(part.get("text"), str):
            return "text", part
    what = (
        str(part.get("type") or next(iter(part), "empty"))[:40] if isinstance(part, dict) else "a bare value"
    )
    raise BadRow(f"{where} has a part that is not text ({what}) and cannot be read here", "remove it")


def _text(body: Any, where: str) -> str:
    if isinstance(body, list):
        return "".join(_text(inner, where) for inner in body)
    if not isinstance(body, dict):
        return as_text(body, "content")
    for key in ("text", "thinking", "reasoning", "value", "content", "refusal", "reasoningText", "summary"):
        if body.get(key) is not None:
            return _text(body[key], where)
    raise BadRow(f"{where} has a part with no text in it", "add it, or remove the part")


def _calls(body: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(body, dict) and "name" in body:
        arguments = next(
            (body[key] for key in ("arguments", "args", "input", "parameters") if key in body), None
        )
        body = tools.call(body["name"], arguments, _identifier(body))
    elif isinstance(body, dict) and "function" not in body:
        body = _text(body, where)
    return tools.calls(body, where)


def _result(body: Any, where: str) -> Message:
    body = body if isinstance(body, dict) else {"content": body}
    keys = ("content", "response", "output", "result", "value", "text")
    content = next((body[key] for key in keys if body.get(key) is not None), "")
    typed = isinstance(content, list) and body.get("content") is content
    if typed:
        parts = [_json(p["json"]) if isinstance(p, dict) and "json" in p else p for p in content]
        content = plain_text(parts, f"the tool result in {where}")
    identity = {"name": body.get("name"), "tool_call_id": _identifier(body)}
    failed = {key: body[key] for key in ("is_error", "status") if body.get(key) in (True, "error")}
    message = {"role": "tool", "content": content if isinstance(content, str) else _json(content)}
    return message | {key: value for key, value in identity.items() if value} | failed


def _identifier(body: dict[str, Any]) -> Any:
    keys = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")
    return next((body[key] for key in keys if body.get(key)), None)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
