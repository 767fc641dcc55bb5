"""Splits a reply's text into reasoning, answer and tool calls, in the form that training gave them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import (
    ANSWER,
    QUESTION,
    STAND_IN,
    THOUGHT,
    ChatTemplate,
    probe_call,
    probe_tool,
)
from lm_assets.data.tokenizing.conversation_layout import Conversations
from lm_assets.data.tokenizing.thoughts import CLOSE, OPEN, Thoughts
from lm_assets.inference.call_syntax import FIRST, Call, CallSyntax, first_tag


@dataclass(frozen=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyForm:
    def __init__(self, template: ChatTemplate) -> None:
        self._conversations = Conversations(template, allow_dropping=("tools", "reasoning"))
        self.thoughts = Thoughts.of(template)
        self._spelling = self.thoughts.opening + self.thoughts.closing
        """The text of all the probes."""
        self._opening = self.thoughts.opening.strip() or OPEN
        self._closing = first_tag(self.thoughts.closing) or CLOSE
        prompt = template.prompt([QUESTION], None)
        self.unprompted = prompt[len(template.render([QUESTION], prompt=True)) :]
        """The heading that training put before a reply, where the template writes no generation prompt."""

        def after_thought(reply: str) -> str:
            return self._thought(reply, self.thoughts.opened_by(prompt), True)[1]

        answers = [self._written(ANSWER), self._written(ANSWER | {"reasoning_content": THOUGHT})]
        self._headings = {after_thought(answer).partition(STAND_IN)[0] for answer in answers}
        self._trailer = answers[0].partition(STAND_IN)[2]
        calling = ANSWER | {"content": ""}
        self.calls = CallSyntax.of(lambda calls: self._written(calling | {"tool_calls": calls}))
        self._markers: set[str] = set()
        """What comes before the name of a call, after the prompt, a thought or some text."""
        if self.calls:
            for first in ({}, {"reasoning_content": THOUGHT}, ANSWER):
                written = self._written(calling | first | {"tool_calls": [probe_call(FIRST, {})]})
                heading, has_text, marker = after_thought(written.partition(FIRST)[0]).rpartition(STAND_IN)
                self._headings.update([heading] if has_text else [])
                self._markers |= {self._without_heading(marker).lstrip()} - {""}

    def stray_tokens(self, tokenizer: Any) -> dict[int, str]:
        """The special tokens that have no part in a reply's form, and so are left out of its text."""
        special = {at: token.content for at, token in tokenizer.added_tokens_decoder.items() if token.special}
        return {at: text for at, text in special.items() if text not in self._spelling}

    def parts(self, text: str, opened: bool, tools: list[Any] | None, complete: bool) -> Parts:
        """Until the text is `complete`, what may yet prove to be a marker is held back, so parts only grow.

        `opened` says that the prompt has opened a thought.
        """
        reasoning, rest = self._thought(text, opened, complete)
        markers = self._markers if tools else set()
        if not complete and any(heading.lstrip().startswith(rest.lstrip()) for heading in self._headings):
            return Parts(reasoning)
        rest, calls = self._without_heading(rest), list[Call]()
        rest = rest.lstrip() if reasoning else rest
        if not complete:
            tags = [*map(first_tag, markers)]
            rest = held_back(before_any(rest, tags), [*tags, self._trailer])
            return Parts(reasoning, rest.rstrip() if tags else rest)
        if self.calls and tools and markers:
            rest, calls = self.calls.read(rest, markers, tools)
        rest = rest.removesuffix(self._trailer)
        return Parts(reasoning, rest.rstrip() if calls else rest, calls)

    def _thought(self, text: str, opened: bool, complete: bool) -> tuple[str, str]:
        """The thought, and what follows it."""
        start = text.lstrip()
        if not (opened or start.startswith(self._opening)):
            return "", "" if not complete and self._opening.startswith(start) else text
        thought, closed, rest = start.removeprefix(self._opening).partition(self._closing)
        if not (closed or complete):
            thought = "" if self._opening.startswith(start) else held_back(thought, [self._closing])
        return thought.strip(), rest.lstrip("\n")

    def _without_heading(self, text: str) -> str:
        for heading in sorted(self._headings, key=len, reverse=True):
            if heading.strip() and text.lstrip().startswith(heading.lstrip()):
                return text.lstrip().removeprefix(heading.lstrip())
        return text.removeprefix(max(filter(text.startswith, self._headings), key=len, default=""))

    def _written(self, reply: Message) -> str:
        """What a model is trained to write for this reply, without the token that stops it."""
        tools = [probe_tool(FIRST)] if "tool_calls" in reply else None
        try:
            text, spans = self._conversations.with_targets([QUESTION, reply], tools)[0][0]
        except BadRow:
            return ""
        template, text = self._conversations.template, text[slice(*spans[0])]
        self._spelling += text
        stop = next(filter(text.endswith, [*template.stops, template.variables["eos_token"]]), "")
        return text.removesuffix(stop)


def before_any(text: str, markers: Iterable[str]) -> str:
    return text[: min((at for marker in markers if (at := text.find(marker)) >= 0), default=None)]


def held_back(text: str, markers: Iterable[str]) -> str:
    """The text without any ending that may be the start of a marker."""
    sizes = (n for marker in markers for n in range(1, len(marker) + 1) if text.endswith(marker[:n]))
    return text[: len(text) - max(sizes, default=0)]
