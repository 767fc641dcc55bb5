"""The bodies of OpenAI's chat completions, in the forms that real servers write them."""

import json
import re
from collections.abc import Callable
from typing import Any

from lm_assets.data.records.record import Message
from lm_assets.inference.asking.exchange import ChatReply

_SENT = ("role", "content", "name", "tool_call_id", "tool_calls")
_FINISH_REASONS = {
    reason: meaning
    for meaning, reasons in {
        "finished": "stop tool_calls function_call eos eos_token end_turn end_of_turn stop_sequence tool_use "
        "tool_call complete completed",
        "too long": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
        "declined": "content_filter content_filtered refusal safety recitation prohibited_content blocklist "
        "sensitive guardrail_intervened",
    }.items()
    for reason in reasons.split()
}
# A server may give the same reasoning in several of these, so the first that has any is used.
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "thinking",
    "reasoning_details",
    "thinking_blocks",
)
_TEXT_FIELDS = ("text", "thinking", "reasoning", "content", "summary")
_REASONING_PART = re.compile("think|thought|reason", re.IGNORECASE)


def on_the_wire(message: Message) -> Any:
    """The API wants each call's arguments as JSON text, and no key that it does not know."""
    sent = {key: message[key] for key in _SENT if key in message}
    if calls := sent.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in calls]
    return sent


def read_completion(body: Any, max_new_tokens: int, masked: Callable[[str], str]) -> ChatReply:
    """The first choice's reply. A body of another shape raises whatever indexing it does."""
    choice, tokens = body["choices"][0], int((body.get("usage") or {}).get("completion_tokens") or 0)
    finish = choice.get("finish_reason")
    meaning = _FINISH_REASONS.get(str(finish).lower())
    if meaning == "declined":  # A filter may leave the message out.
        return ChatReply(fault="a refusal", tokens=tokens)
    returned = choice["message"]
    parts = _parts(returned.get("content"))
    if returned.get("refusal") or any(part.get("type") == "refusal" for part in parts):
        return ChatReply(fault="a refusal", tokens=tokens)
    if not meaning and tokens < max_new_tokens:
        detail = f"the finish reason {masked(json.dumps(finish))[:60]}"
        return ChatReply(fault="cut off", detail=detail, tokens=tokens)
    thoughts = [*map(returned.get, _REASONING_FIELDS), list(filter(_is_reasoning, parts))]
    message: Message = {
        "role": "assistant",
        "content": masked(_text([part for part in parts if not _is_reasoning(part)])),
        "reasoning_content": masked(next(filter(str.strip, map(_reasoning, thoughts)), "")),
    }
    older_form = [{"function": call} for call in [returned.get("function_call")] if call]
    try:
        message["tool_calls"] = [_call(call, masked) for call in returned.get("tool_calls") or older_form]
        json.dumps(message, ensure_ascii=False).encode()
    except ValueError:  # Half of a call's arguments, or of a surrogate pair.
        return ChatReply(fault="cut off", tokens=tokens)
    return ChatReply.of(message, meaning == "finished", tokens)


def _parts(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content or ""]
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _is_reasoning(part: dict[str, Any]) -> bool:
    return part.get("thought") is True or bool(_REASONING_PART.search(part.get("type") or ""))


def _reasoning(value: Any) -> str:
    """A field's reasoning, with each of its blocks as a paragraph."""
    return "\n\n".join(filter(None, map(_text, value if isinstance(value, list) else [value])))


def _text(value: Any) -> str:
    """The text in typed parts, however they are nested. A citation or an encrypted thought has none."""
    if isinstance(value, list):
        return "".join(map(_text, value))
    if isinstance(value, dict):
        return _text(next(filter(None, map(value.get, _TEXT_FIELDS)), ""))
    return value if isinstance(value, str) else ""


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or {}
    return function | {
        "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    }


def _call(call: dict[str, Any], masked: Callable[[str], str]) -> dict[str, Any]:
    arguments = json.loads(masked(_with_text(call["function"])["arguments"]), strict=False)
    function = {"name": masked(call["function"]["name"]), "arguments": arguments}
    return ({"id": masked(call["id"])} if call.get("id") else {}) | {"type": "function", "function": function}
