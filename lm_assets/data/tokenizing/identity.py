"""Identifies a record by what it says, whatever file it came from and whatever tokenizer reads it.

The validation split is drawn by these hashes, so the way that they are made is fixed.
"""

import json
import unicodedata
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_intdigest

from lm_assets.data.records.record import Message, Record

_SPACE = b" \t\r\n"


def identity(record: Record) -> tuple[int, int]:
    """The hashes of its prompt and of all its content. A document is its own prompt."""
    if not record.messages:
        text = _encoded(record.text or "")
        return xxh3_64_intdigest(text.translate(None, _SPACE)), _content_hash(text)
    content = "\0".join([*map(_as_text, record.messages), _canonical(record.tools) if record.tools else ""])
    if record.rejected:
        content += "\0".join(["\0rejected", *map(_as_text, record.rejected)])
    prompt = _encoded(_prompt(record.messages) or content).translate(None, _SPACE)
    return xxh3_64_intdigest(prompt), _content_hash(_encoded(content))


def _prompt(messages: list[Message]) -> str:
    """The messages before the first reply, which a conversation shares with any that continues it."""
    parts, asked = [], False
    for message in messages:
        if message["role"] != "assistant":
            parts.append(message["content"])
            asked = asked or message["role"] != "system"
        elif asked:
            break
    return "\0".join(parts) if asked else ""


def _as_text(message: Message) -> str:
    text = f"{message['role']}\0{message['content']}\0{message.get('reasoning_content') or ''}"
    for call in message.get("tool_calls") or ():
        arguments: Any = call["function"].get("arguments") or {}
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments, strict=False)
        text += f"\0{call['function']['name']}\0{_canonical(arguments)}"
    return text


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _encoded(text: str) -> bytes:
    return unicodedata.normalize("NFC", text).encode()


def _content_hash(text: bytes) -> int:
    return xxh3_64_intdigest(text.replace(b"\r\n", b"\n") if b"\r" in text else text)
