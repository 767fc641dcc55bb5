"""Which text of a row's sequences is trained on, given its flags and `data.train_on`.

A place in a message is found by marking it, laying the row out again, and seeing where the mark went.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from lm_assets.data.records.inline_thoughts import inline
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import Span

_MARK = re.compile(r"Zq7(from|to|turn|message)(\d+)qZ")


def flagged(message: Message, train_on_all: bool) -> bool:
    """Whether a flag excludes part of a reply, or a prompt that would otherwise be trained on."""
    if message["role"] != "assistant":
        return train_on_all and bool(message.get("untrained") or not message.get("weight", 1))
    return bool(message.get("untrained") or message.get("untrained_reasoning"))


def marked(message: Message, number: int, train_on_all: bool) -> Message:
    content, prompt = message["content"], message["role"] != "assistant"
    if flagged(message, train_on_all):
        whole_turn = prompt and not message.get("weight", 1)
        content = _with_holes(message, [(0, len(content))] if whole_turn else _untrained(message), whole_turn)
        if message.get("untrained_reasoning") and (thought := message.get("reasoning_content")):
            holed = _with_holes({"role": "user", "content": thought}, [(0, len(thought))], False)
            message = message | {"reasoning_content": holed}
    if train_on_all and prompt and content.strip():
        start = len(content) - len(content.lstrip())
        content = f"{content[:start]}Zq7message{number}qZ{content[start:]}"
    return message | {"content": content}


def _untrained(message: Message) -> list[Span]:
    spans = [(start, end) for start, end in message.get("untrained") or ()]
    if not (parts := inline(message)):
        return spans
    spans += [(parts[0].start, parts[0].stop)] if message.get("untrained_reasoning") else []
    # A template may cut the text at a thought's tags, so no mark goes outside them.
    return [(max(start, part.start), min(end, part.stop)) for start, end in spans for part in parts]


def _with_holes(message: Message, spans: list[Span], whole_turn: bool) -> str:
    """Puts marks around each span, inside whitespace that a template may trim. Each counts that space."""
    content, parts, done = message["content"], [], 0
    for start, end in sorted(spans):
        piece = content[(start := max(start, done)) : end]
        if inner := piece.strip():
            before = len(piece) - len(piece.lstrip())
            after = len(piece) - before - len(inner)
            closing = f"Zq7{'turn' if whole_turn else 'to'}{after}qZ"
            parts += [content[done : start + before], f"Zq7from{before}qZ", inner, closing]
            done = start + before + len(inner)
    return "".join([*parts, content[done:]])


@dataclass
class Marks:
    text: str
    """Without the marks."""
    holes: list[Span] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)
    """Where each prompt's text starts, by its message's number."""

    @classmethod
    def of(cls, marked_text: str, added_tokens: list[str]) -> "Marks":
        marks, removed, start = cls(_MARK.sub("", marked_text)), 0, 0
        text = marks.text
        for mark in _MARK.finditer(marked_text):
            at, kind, count = mark.start() - removed, mark[1], int(mark[2])
            removed += len(mark[0])
            if kind == "message":
                marks.starts[count] = at
            elif kind == "from":
                # A token has the space before its word, and would be trained for that space alone.
                before = text[max(at - max(count, text[at - 1 : at] == " "), 0) : at]
                start = at - len(before) + len(before.rstrip())
            else:
                after = text[at : at + count]
                end = at + len(after) - len(after.lstrip())
                closers = [
                    len(token) for token in added_tokens if kind == "turn" and text.startswith(token, end)
                ]
                marks.holes.append((start, end + max(closers, default=0)))
        return marks


def subtract(spans: list[Span], holes: list[Span]) -> Iterator[Span]:
    """The parts of the spans that lie outside the holes. Both lists must be sorted."""
    at = 0
    for start, end in spans:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                yield start, holes[at][0]
            start = max(start, holes[at][1])
            if start > end:
                break
            at += 1
        if start < end:
            yield start, end
