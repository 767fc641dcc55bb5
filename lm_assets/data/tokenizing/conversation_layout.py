"""From a conversation to the texts that are tokenized, and the spans of each to train on.

Two rules hold for every row. Each trained reply follows its own generation prompt, is trained once, and
ends in a token that stops generation. And all that the row holds is in the texts, or it is refused.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing import completeness, targets
from lm_assets.data.tokenizing.calls import CallFormat, Numbered
from lm_assets.data.tokenizing.chat_template import ChatTemplate, Span, TemplateRefusal
from lm_assets.data.tokenizing.completeness import KINDS, ContentLost
from lm_assets.data.tokenizing.sequences import ReplyLayout, Sequence

Target = tuple[str, list[Span]]
Targets = tuple[list[Target], frozenset[str]]
"""Each sequence of a row with the spans to train on, and the kinds of content that were dropped."""

_SHAPES_KEPT = 4096


class LaidOut(NamedTuple):
    messages: list[Message]
    numbers: list[int]
    tools: Any
    sequences: list[Sequence]


@dataclass
class Conversations:
    template: ChatTemplate
    train_on: str = "assistant"
    allow_dropping: tuple[str, ...] = ()
    system: str | None = None
    _lost_by_shape: dict[Any, ContentLost | None] = field(default_factory=dict, init=False)

    def with_targets(self, messages: list[Message], tools: Any) -> Targets:
        numbered, train_on_all = self._numbered(messages), self.train_on == "all"
        laid, dropped = self._lay_out_checked(numbered, tools)
        sequences = laid.sequences
        marks = [targets.Marks(sequence.text) for sequence in sequences]
        if (train_on_all and len(sequences) > 1) or any(targets.flagged(m, train_on_all) for m in messages):
            marked = [(number, targets.marked(m, number, train_on_all)) for number, m in numbered]
            again = self._lay_out(marked, tools, dropped).sequences
            marks = [targets.Marks.of(sequence.text, self.template.added_tokens) for sequence in again]
            if [sequence.text for sequence in marks] != [sequence.text for sequence in sequences]:
                raise BadRow(
                    "the chat template changes its text, so the parts to train on cannot be told from the "
                    "rest",
                    "flag whole replies and set `data.train_on: assistant`, or set `data.template`",
                )
        trained, following = [], 0
        for sequence, mark in zip(sequences, marks, strict=True):
            spans, holes = list(sequence.replies.values()), mark.holes
            if train_on_all:
                # What an earlier sequence has trained is only context here.
                start = spans[0][0] if spans else len(sequence.text)
                if following < len(laid.numbers):
                    start = mark.starts.get(laid.numbers[following], start) if following else 0
                spans, following = [(start, len(sequence.text))], max(sequence.replies, default=0) + 1
                unweighted = [
                    span for at, span in sequence.replies.items() if not laid.messages[at].get("weight", 1)
                ]
                holes = sorted(holes + unweighted)
            if spans := list(targets.subtract(spans, holes)) if holes or train_on_all else spans:
                trained.append((sequence.text, spans))
        return trained or [(sequences[-1].text, [])], dropped

    def prompt(self, messages: list[Message], tools: Any) -> str:
        """The generation prompt after these messages, as training would give it."""
        asked = self._numbered([*messages, {"role": "assistant", "content": "?"}])
        laid, _ = self._for_prompts._lay_out_checked(asked, tools)
        return self.template.render(laid.messages[:-1], laid.tools, prompt=True)

    def last_reply(self, messages: list[Message], tools: Any) -> Target:
        """The sequence that trains the last message, which is a reply."""
        return self._for_prompts.with_targets(messages, tools)[0][-1]

    @cached_property
    def _for_prompts(self) -> "Conversations":
        return Conversations(self.template, "last_turn", self.allow_dropping)

    @cached_property
    def _layout(self) -> ReplyLayout:
        self.template.ending  # noqa: B018  Raises for a template that suits no row, before any is blamed.
        return ReplyLayout(self.template)

    @cached_property
    def _calls(self) -> CallFormat:
        return CallFormat.of(self.template)

    def _numbered(self, messages: list[Message]) -> Numbered:
        if self.system and messages[0]["role"] != "system":
            return list(enumerate([{"role": "system", "content": self.system}, *messages]))
        return list(enumerate(messages, 1))

    def _lay_out_checked(self, messages: Numbered, tools: Any) -> tuple[LaidOut, frozenset[str]]:
        dropped: frozenset[str] = frozenset()
        while True:
            try:
                laid = self._lay_out(messages, tools, dropped)
                self._check_shape(laid)
                self._check(laid)
                return laid, dropped
            except ContentLost as lost:
                fault = lost
            except TemplateRefusal as refusal:
                fault = self._cause_of_refusal(messages, tools, dropped, refusal)
            if fault.kind not in self.allow_dropping or fault.kind in dropped:
                raise fault.with_traceback(None)
            dropped |= {fault.kind}

    def _cause_of_refusal(
        self, messages: Numbered, tools: Any, dropped: frozenset[str], refusal: TemplateRefusal
    ) -> ContentLost:
        """Finds the kind of content that the template refuses, by removing each kind in turn."""
        row = completeness.without(dropped, messages, tools)
        present = [kind for kind in KINDS if completeness.without(dropped | {kind}, messages, tools) != row]
        present.sort(key=lambda kind: kind not in self.allow_dropping)
        calling = [kind for kind in present if kind in ("tool_calls", "tool_results")]
        for tried in filter(None, [*([kind] for kind in present), calling, present]):
            with suppress(BadRow):
                self._lay_out(messages, tools, dropped | set(tried))
                return ContentLost(tried[0], f"it says: {refusal.reason}")
        raise refusal

    def _lay_out(self, numbered: Numbered, tools: Any, dropped: frozenset[str]) -> LaidOut:
        layout = self._layout
        if dropped:
            numbered, tools = completeness.without(dropped, numbered, tools)
        if not layout.thoughts.takes_tags:
            numbered = [(number, layout.thoughts.adapted(message)) for number, message in numbered]
        if any(message.get("tool_calls") for _, message in numbered):
            numbered = self._calls.adapted(numbered)
        numbers, messages = [number for number, _ in numbered], [message for _, message in numbered]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if self.train_on == "last_turn":
            replies = [at for at in replies if numbers[at] == numbers[replies[-1]]]
        if self.train_on != "all":
            replies = [at for at in replies if messages[at].get("weight", 1)]
        return LaidOut(messages, numbers, tools, layout.sequences(messages, tools, replies))

    def _check(self, laid: LaidOut) -> None:
        """Raises unless each trained reply is in its span, and each other message in the prompt after it."""
        done, last = 0, laid.sequences[-1].text
        for sequence in laid.sequences:
            for index, (start, end) in sequence.replies.items():
                prompt = sequence.text[:start]
                completeness.check_message(sequence.text[start:end], laid.messages[index])
                if laid.tools and not done:
                    completeness.check_tools(prompt, laid.tools)
                for message in laid.messages[done:index]:
                    completeness.check_message(prompt, message)
                done = index + 1
        for message in laid.messages[done:] if self.train_on == "all" else ():
            completeness.check_message(last, message)

    def _check_shape(self, laid: LaidOut) -> None:
        """Checks each shape of row once with unique texts, since a real row's text may match by chance."""
        replies = tuple(index for sequence in laid.sequences for index in sequence.replies)
        unweighted = tuple(index for index in replies if not laid.messages[index].get("weight", 1))
        shape, count = completeness.shape_of(laid.messages), min(len(laid.tools or ()), 2)
        if (key := (shape, count, replies, unweighted)) not in self._lost_by_shape:
            if len(self._lost_by_shape) >= _SHAPES_KEPT:
                self._lost_by_shape.clear()
            messages, tools = completeness.probe_conversation(shape, count)
            for index in unweighted:
                messages[index]["weight"] = 0
            if any(calls for *_, calls in shape):
                messages = [message for _, message in self._calls.adapted(list(enumerate(messages)))]
            self._lost_by_shape[key] = None
            try:
                sequences = self._layout.sequences(messages, tools, list(replies))
                self._check(LaidOut(messages, [], tools, sequences))
            except ContentLost as lost:
                self._lost_by_shape[key] = lost.with_traceback(None)
            except BadRow:  # The template wants something that only the real row has.
                pass
        if fault := self._lost_by_shape[key]:
            raise fault.with_traceback(None)
