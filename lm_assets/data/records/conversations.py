"""Brings OpenAI's and ShareGPT's messages to the form that chat templates take."""

from typing import Any

from lm_assets.data import limits
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message, Record, as_structure, as_text

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bot model ai bing bard function_call",
        "tool": "tool function observation function_response ipython",
    }.items()
    for alias in aliases.split()
}


def conversation(turns: Any, system: str = "", tools: Any = None) -> Record:
    turns = as_structure(turns, "messages")
    if not isinstance(turns, list):
        raise BadRow("its messages are not a list; write them as [{role, content}, ...]")
    if len(turns) > limits.MESSAGES:
        raise BadRow(f"has more than the limit of {limits.MESSAGES:,} messages; split it")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("has no assistant turn; add a reply or remove the row")
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = as_structure(tools, "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("its tools are not a list of objects; mend or remove them")
    return Record(messages=messages, tools=[_function(tool) for tool in tools] or None)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"message {number} is not an object; write it as {{role, content}}")
    rest = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"message {number} has the role `{speaker}`; use system, user, assistant or tool")
    content = next((rest.pop(key) for key in ("content", "value", "text") if key in rest), None)
    if speaker == "function_call":
        content, rest["tool_calls"] = "", as_structure(content, "function_call")
    calls = as_structure(rest.pop("tool_calls", None) or rest.pop("function_call", None), "tool_calls")
    weight = rest.pop("weight", rest.pop("train", 1))
    if weight not in (0, 1, "0", "1"):
        raise BadRow(f"message {number} has the weight {weight!r}; use 1 to train on it, or 0 not to")

    message = {"role": _ROLES[speaker], "content": _content(content, number), **rest}
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and _function(call)["function"].get("name") for call in calls):
            raise BadRow(f"message {number} has a tool call with no function name; add it")
        message["tool_calls"] = [_function(call) for call in calls]
    if message["role"] == "assistant" and not int(weight):
        message["weight"] = 0
    elif message["role"] == "assistant" and not (calls or message["content"].strip()):
        raise BadRow(f"the reply in message {number} is empty; write one or remove the row")
    elif content is None and not calls:
        raise BadRow(f"message {number} has no `content`; add it")
    return message


def _content(content: Any, number: int) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow(f"message {number} has a part that is not text, such as an image; remove it")
    return "".join(texts)  # type: ignore[arg-type]


def _function(entry: dict[str, Any]) -> dict[str, Any]:
    return entry if isinstance(entry.get("function"), dict) else {"type": "function", "function": entry}
