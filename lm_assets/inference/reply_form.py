"""Splits a reply's text into reasoning, answer and tool calls, in the form that training gave them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.records.inline_thoughts import CLOSE, OPEN, thought_and_answer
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
from lm_assets.data.tokenizing.thoughts import Thoughts
from lm_assets.data.tokenizing.turn_markers import turn_markers
from lm_assets.inference.call_syntax import FIRST, Call, CallSyntax, first_tag
from lm_assets.inference.strict_tools import holds_content

# Many base models have these tokens, though they are trained with another template or none.
_CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class Parts:
    """A parsed reply. Scores, rewards, teachers, judges, `predict`, `chat` and `serve` all read this."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    cut_off: bool = False
    """It reached its limit of tokens before the model ended it."""
    content_start: int = field(default=0, compare=False, repr=False)
    """Where the content begins in the text that was parsed."""

    @classmethod
    def of(cls, message: Message) -> "Parts":
        """The parts of a row's or a server's reply, whose thought may be written in its text."""
        calls = []
        for function in (call["function"] for call in message.get("tool_calls") or ()):
            arguments = function.get("arguments") or {}
            with suppress(TypeError, ValueError, RecursionError):
                arguments = json.loads(arguments, strict=False)  # type: ignore[arg-type]
            calls.append(Call(function["name"], arguments))
        return cls(*thought_and_answer(message), calls)

    def as_message(self, first_call: int = 0) -> Message:
        """As a turn of a conversation. Its calls' ids are numbered from `first_call`."""
        calls = [probe_call(*call, number) for number, call in enumerate(self.calls, first_call)]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: v for key, v in more.items() if v}

    def since(self, before: "Parts") -> tuple[str, str]:
        """The reasoning and the content that are new. Content starts again if it proves to be a thought."""
        sent = "" if self.reasoning and not before.reasoning else before.content
        return self.reasoning[len(before.reasoning) :], self.content[len(sent) :]

    def besides_content(self) -> dict[str, Any]:
        """Its reasoning and calls as JSON values, where it has any."""
        parts = {"reasoning": self.reasoning, "calls": [call._asdict() for call in self.calls]}
        return {name: part for name, part in parts.items() if part}


class ThoughtFrame(NamedTuple):
    """What a reply has before a thought, and between that and its answer or its first call's name."""

    opening: str
    before_answer: str
    before_call: str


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
        heading, _, self._trailer = answers[0].partition(STAND_IN)
        self.around_answer = heading, self._trailer
        """What a model is trained to write before and after an answer that has no thought."""
        opening, thought, closing = answers[1].partition(STAND_IN)[0].partition(THOUGHT)
        self.around_thought = (opening, closing) if thought and closing.strip() else None
        """What it writes before a thought, and between that and the answer."""
        calling = ANSWER | {"content": ""}
        self.calls = CallSyntax.of(lambda calls: self._written(calling | {"tool_calls": calls}))
        self._markers: set[str] = set()
        """What comes before the name of a call, after the prompt, a thought or some text."""
        self.around_text_of_call: tuple[str, str] | None = None
        """What comes before text that precedes a call, and between that and the call's name."""
        self._thought_to_call = ""
        for first in ({}, {"reasoning_content": THOUGHT}, ANSWER) if self.calls else ():
            written = self._written(calling | first | {"tool_calls": [probe_call(FIRST, {})]})
            lead = written.partition(FIRST)[0]
            heading, has_text, marker = after_thought(lead).rpartition(STAND_IN)
            self._headings.update([heading] if has_text else [])
            self._markers |= {self._without_heading(marker).lstrip()} - {""}
            self._thought_to_call += lead.partition(THOUGHT)[2]
            if STAND_IN in lead:
                self.around_text_of_call = lead.partition(STAND_IN)[::2]
        self.call_tags = sorted({*map(first_tag, self._markers)})

    def thought_frame(self, opened: bool, thinks: bool) -> ThoughtFrame | None:
        """None unless the prompt has `opened` a thought, or the model `thinks` of its own accord."""
        if not (opened or thinks):
            return None
        heading = self.around_answer[0]
        # A template that has no place for reasoning takes it between tags, in the reply's text.
        inline = "" if opened else heading + self.thoughts.opening, self.thoughts.closing
        opening, closing = self.around_thought or inline
        marker = self.calls.before_name.removeprefix(heading) if self.calls else ""
        return ThoughtFrame(opening, closing, self._thought_to_call or closing + marker)

    def starts_call(self, text: str, tools: list[Any]) -> bool:
        """Whether the text holds the start of a call of one of the tools."""
        names = [str(tool["function"].get("name")) for tool in tools]
        return any(marker + name in text for marker in self._markers for name in names)

    def marker_tokens(self, tokenizer: Any) -> set[int]:
        """The added tokens that frame a turn, a thought or a call."""
        spelt = {token for text, token in tokenizer.get_added_vocab().items() if text in self._spelling}
        return spelt | self.stray_tokens(tokenizer).keys()

    def stray_tokens(self, tokenizer: Any) -> dict[int, str]:
        """The tokens that only frame a turn or pad, and are left out of a reply's text. All others stay."""
        template = self._conversations.template
        first_turn, _, later = template.probe(ANSWER, QUESTION, ANSWER).partition(STAND_IN)
        # A token that only the first turn has is one that a default system message speaks of.
        framing = {token for token in turn_markers(template) if token in later or token not in first_turn}
        framing |= {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *_CHATML_MARKERS}
        added = {at: token.content for at, token in tokenizer.added_tokens_decoder.items()}
        return {at: text for at, text in added.items() if text in framing and text not in self._spelling}

    def leaves_thought_open(self, prompt: str, cue: str) -> bool:
        """Whether a reply starts within a thought, after a prompt and then the reply's first words."""
        opened = self.thoughts.opened_by(prompt) or cue.lstrip().startswith(self._opening)
        return opened and self._closing not in cue

    def parts(
        self,
        text: str,
        opened: bool,
        tools: list[Any] | None,
        complete: bool,
        output: OutputSpec | None = None,
    ) -> Parts:
        """Until the text is `complete`, what may yet prove to be a marker is held back, so parts only grow.

        The exception is a thought without an opening tag, which passes for content until it is closed.
        `opened` says that the prompt has opened a thought. Where the reply was held to the labels or the
        schema of an `output`, a marker that the answer spells is part of that answer.
        """
        if output and (label := self._as_label(text, output.labels, complete)):
            return label
        tags, held = self.call_tags if tools else [], holds_content(output)
        reasoning, rest = self._thought(text, opened, complete)
        # Training also takes `</think>` to end a thought that nothing has opened.
        if not (reasoning or held) and CLOSE in before_any(rest, tags):
            reasoning, rest = thought_and_answer(ANSWER | {"content": rest})
        if not complete and any(heading.lstrip().startswith(rest.lstrip()) for heading in self._headings):
            return Parts(reasoning)
        rest = self._without_heading(rest)
        rest = rest.lstrip() if reasoning else rest
        start = len(text) - len(rest)
        if not complete:
            rest = held_back(before_any(rest, tags), [*tags, self._trailer, CLOSE])
            return Parts(reasoning, rest.rstrip() if tags else rest, content_start=start)
        around, calls = (
            self.calls.read(rest, self._markers, tools) if self.calls and tools and tags else ("", [])
        )
        around, names = (
            around.removesuffix(self._trailer),
            [tool["function"].get("name") for tool in tools or ()],
        )
        if calls and not (held and (around.strip() or calls[0].name not in names)):
            return Parts(reasoning, around.rstrip(), calls, content_start=start)
        return Parts(reasoning, rest.removesuffix(self._trailer), content_start=start)

    def _as_label(self, text: str, labels: tuple[str, ...], complete: bool) -> Parts | None:
        """The parts of a reply that is a label alone, or may become one. A label may spell any marker."""
        before, after = self.around_answer
        if complete:
            label = text.removeprefix(before).removesuffix(after)
            return Parts(content=label, content_start=len(before)) if label in labels else None
        return Parts() if any(f"{before}{label}{after}".startswith(text) for label in labels) else None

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
