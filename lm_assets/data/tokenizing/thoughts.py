"""How a chat template writes reasoning, which is found by probing it."""

import re
from dataclasses import dataclass

from lm_assets.data.records.inline_thoughts import CLOSE, OPEN, inline, thought_and_answer, without_thought
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import (
    ANSWER,
    FUNCTION,
    QUESTION,
    STAND_IN,
    THOUGHT,
    ChatTemplate,
    probe_call,
)

_FIRST_TAG = re.compile(r"\s*[<\[][^>\]]*[>\]]\s*")
_LAST_TAG, _LAST_LINE = re.compile(r"[<\[][^<\[\n]*\s*\Z"), re.compile(r"[^\n]+\s*\Z")
_OPEN_THOUGHT = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>(\s*)\Z")


@dataclass(frozen=True)
class Thoughts:
    opening: str
    closing: str
    known: bool
    """Whether its model thinks: the template writes thoughts, opens them, or cuts them out."""
    takes_tags: bool
    """Whether a thought between tags in a reply's text can be given to it as it is."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "Thoughts":
        prompt = template.prompt([QUESTION], None)
        tagged = template.probe(ANSWER | {"content": f"{OPEN}\n{THOUGHT}\n{CLOSE}\n\n{STAND_IN}"})
        calling = ANSWER | {"content": "", "tool_calls": [probe_call(FUNCTION, {"key": "value"})]}
        for reply in (ANSWER, calling):  # Some show reasoning only before a call.
            text = template.probe(reply | {"reasoning_content": THOUGHT})
            before, shown, after = text.partition(THOUGHT)
            if not shown:
                continue
            opening = before[len(prompt) :] if before.startswith(prompt) else ""
            if not opening.strip():
                opening = _matched(_LAST_TAG.search(before) or _LAST_LINE.search(before))
            closing = after.partition(STAND_IN)[0] if reply is ANSWER else _matched(_FIRST_TAG.match(after))
            return cls(opening, closing, True, _alike(tagged, text))
        if opened := _OPEN_THOUGHT.search(prompt):
            return cls(opened[0], f"\n</{opened[1]}>\n\n" if opened[2] else f"</{opened[1]}>", True, True)
        return cls(f"{OPEN}\n", f"\n{CLOSE}\n\n", STAND_IN in tagged and THOUGHT not in tagged, True)

    def adapted(self, message: Message) -> Message:
        if self.takes_tags or not inline(message):
            return message
        thought, plain = thought_and_answer(message)[0], without_thought(message)
        return plain | {"reasoning_content": thought} if thought else plain

    def opened_by(self, prompt: str) -> bool:
        return _ends_in(prompt, self.opening)

    def closed_by(self, prompt: str) -> bool:
        return _ends_in(prompt, self.closing)

    def closed_in(self, reply: str) -> bool:
        return (_matched(_FIRST_TAG.match(self.closing)) or self.closing).strip() in reply


def _matched(match: re.Match[str] | None) -> str:
    return match[0] if match else ""


def _alike(first: str, second: str) -> bool:
    return "".join(first.split()) == "".join(second.split())


def _ends_in(prompt: str, marker: str) -> bool:
    return bool(marker := marker.strip()) and prompt[-200:].rstrip().endswith(marker)
