"""The normalized form of a row: a document, or a conversation."""

import hashlib
import json
import operator
from dataclasses import dataclass, field
from typing import Any, TypedDict

from lm_assets.data import limits
from lm_assets.data.limits import BadRow

Message = dict[str, Any]
SIDES = ("chosen", "rejected")
IMAGE_MARK = "\ufdd0"
"""In the content of a message that has `images`, it stands where each is. It is no character of any text."""


class ImageInfo(TypedDict):
    """An entry of a message's `images`. The size is that of the upright image."""

    sha256: str
    width: int
    height: int


@dataclass(slots=True)
class Record:
    text: str | None = None
    messages: list[Message] | None = None
    tools: list[Any] | None = None
    hashed: list[Message] | None = field(default=None, compare=False, repr=False)
    """The messages as they go into the hash."""
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    """A preference's conversation with each answer. A thumb has only one. `messages` is the first of them."""
    fields: str | None = None
    """For a prompt, all of its row's fields as JSON. The messages may then lack a last reply."""
    task: str | None = None
    """For an environment, a hash of its row's fields. It tells apart rows that have the same prompt."""

    def stored(self) -> dict[str, Any]:
        """Its Parquet row. Messages are JSON text, since Arrow would give all tool calls the same keys."""
        if self.messages:
            messages, hashed, tools, more = self._as_json()
            content = f"m{hashed}{tools or ''}{more or ''}"
        else:
            content, messages, tools, more = f"t{self.text}", None, None, None
        if len(content) > limits.RECORD_CHARACTERS + 1:
            raise BadRow(limits.TOO_LONG)
        try:
            digest = hashlib.sha256(content.encode()).digest()
        except UnicodeEncodeError:
            raise BadRow(
                "is not valid Unicode",
                "save the file as UTF-8, or give the source its encoding, as in `encoding: cp1252`",
            ) from None
        number = int.from_bytes(digest[:8])
        return {"hash": number, "text": self.text, "messages": messages, "tools": tools, "more": more}

    def _as_json(self) -> list[str | None]:
        """A conversation's messages, those that are hashed, its tools, and the rest."""
        others = {key: value for key in (*SIDES, "fields", "task") if (value := getattr(self, key))}
        same = all(map(operator.is_, self.hashed or (), self.messages or ()))
        parts = self.messages, None if same else self.hashed, self.tools, others
        try:
            messages, hashed, *rest = (
                json.dumps(part, ensure_ascii=False) if part else None for part in parts
            )
        except TypeError as error:
            raise BadRow(f"holds a value that is not text or a number ({error})", "convert it") from None
        return [messages, hashed or messages, *rest]

    @classmethod
    def loaded(cls, text: str | None, messages: str, tools: str, more: str | None = None) -> "Record":
        """The inverse of `stored`. An older file has no `more` column."""
        others = json.loads(more) if more else {}
        return cls(
            text, json.loads(messages) if messages else None, json.loads(tools) if tools else None, **others
        )


def images_of(messages: list[Message] | None) -> list[ImageInfo]:
    return [image for message in messages or () for image in message.get("images", ())]


def content_parts(content: str, image_parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's content as typed parts, with one of these at each `IMAGE_MARK`. Empty text has no part."""
    first, *rest = ([{"type": "text", "text": text}] if text else [] for text in content.split(IMAGE_MARK))
    return [*first, *(part for image, text in zip(image_parts, rest, strict=True) for part in (image, *text))]


def keyed_content(message: Message) -> str:
    """Its content with its images' hashes. Whatever compares or hashes messages' texts must use this."""
    if "images" not in message:
        return message["content"]
    return "\0".join([message["content"], *(image["sha256"] for image in message["images"])])


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, BadRow):
        raise value
    if value is None:
        return ""
    if isinstance(value, dict | list | bytes):
        kind = {dict: "an object", list: "a list", bytes: "bytes"}[type(value)]
        raise BadRow(
            f"`{name}` holds {kind}, not text", f"name a text field under `columns`, as in `{name}.0`"
        )
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_structure(value: Any, name: str) -> Any:
    """Parses text as JSON, the only way that a table's cell can hold a list. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRow(f"`{name}` is text that is not valid JSON", "write it as a JSON list") from None
    limits.check_nesting(parsed)
    return parsed
