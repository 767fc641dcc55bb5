"""Separates a reply's reasoning from its answer, where the reasoning is written in its text."""

from lm_assets.data.records.record import Message

OPEN, CLOSE = "<think>", "</think>"


def inline(message: Message) -> tuple[slice, slice] | None:
    """Where the thought and the answer lie, in a reply whose text starts with a thought."""
    content = message["content"]
    end = content.find(CLOSE)
    if end < 0 or message["role"] != "assistant" or message.get("reasoning_content"):
        return None
    before, opened, _ = content[:end].partition(OPEN)
    if opened and before.strip():
        return None
    return slice(len(before + opened) if opened else 0, end), slice(end + len(CLOSE), len(content))


def thought_and_answer(message: Message) -> tuple[str, str]:
    if parts := inline(message):
        return message["content"][parts[0]].strip(), message["content"][parts[1]].lstrip()
    return (message.get("reasoning_content") or "").strip(), message["content"]


def without_thought(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    return kept | {"content": thought_and_answer(message)[1]}
