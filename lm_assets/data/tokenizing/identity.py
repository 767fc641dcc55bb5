"""Identifies a record by what it says, whatever file it came from and whatever tokenizer reads it.

The validation split is drawn by these hashes, so the way that they are made is fixed.
"""

import json
import unicodedata
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_intdigest

from lm_assets.data.records.record import Message, Record, keyed_content

_SPACE = b" \t\r\n"


def identity(record: Record) -> tuple[int, int, int]:
    """The hashes of its prompt, of all its content, and of its question. A document is its own prompt."""
    if not record.messages:
        text = _encoded(record.text or "")
        return (prompt := xxh3_64_intdigest(text.translate(None, _SPACE))), _content_hash(text), prompt
    content = "\0".join([*map(_as_text, record.messages), _canonical(record.tools) if record.tools else ""])
    if record.rejected:
        content += "\0".join(["\0rejected", *map(_as_text, record.rejected)])
    prompt = text_hash(record.task or _prompt(record.messages) or content)
    return prompt, _content_hash(_encoded(content + (record.task or ""))), question_hash(record)


def question_hash(record: Record) -> int:
    """The hash of a task, a document, or the first message that is neither a system message nor a reply."""
    messages = record.messages or ()
    asking = (keyed_content(message) for message in messages if message["role"] in ("user", "tool"))
    return text_hash(record.task or next(asking, None) or record.text or "\0".join(map(_as_text, messages)))


def text_hash(text: str) -> int:
    """A hash that ignores spaces and line ends, and how accents are composed."""
    return xxh3_64_intdigest(_encoded(text).translate(None, _SPACE))


def _prompt(messages: list[Message]) -> str:
    """The messages before the first reply, which a conversation shares with any that continues it."""
    parts, asked = [], False
    for message in messages:
        if message["role"] != "assistant":
            parts.append(keyed_content(message))
            asked = asked or message["role"] != "system"
        elif asked:
            break
    return "\0".join(parts) if asked else ""


def _as_text(message: Message) -> str:
    text = f"{message['role']}\0{keyed_content(message)}\0{message.get('reasoning_content') or ''}"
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
