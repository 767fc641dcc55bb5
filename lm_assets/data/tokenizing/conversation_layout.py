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
from lm_assets.data.tokenizing.calls import Calls, Numbered
from lm_assets.data.tokenizing.chat_template import ChatTemplate, Refused, Span
from lm_assets.data.tokenizing.completeness import KINDS, Lost
from lm_assets.data.tokenizing.sequences import Layout, Sequence

Target = tuple[str, list[Span]]

_SHAPES_KEPT = 4096


class Laid(NamedTuple):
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
    _losses: dict[Any, Lost | None] = field(default_factory=dict, init=False)

    def with_targets(self, messages: list[Message], tools: Any) -> tuple[list[Target], frozenset[str]]:
        """Each sequence, and the kinds of content that were dropped from the row."""
        numbered, everything = self._numbered(messages), self.train_on == "all"
        laid, dropped = self._complete(numbered, tools)
        sequences = laid.sequences
        marks = [targets.Marks(own.text) for own in sequences]
        if (everything and len(sequences) > 1) or any(targets.flagged(m, everything) for m in messages):
            marked = [(number, targets.marked(m, number, everything)) for number, m in numbered]
            again = self._laid(marked, tools, dropped).sequences
            marks = [targets.Marks.of(own.text, self.template.added_tokens) for own in again]
            if [own.text for own in marks] != [own.text for own in sequences]:
                raise BadRow(
                    "the chat template changes its text, so the parts to train on cannot be told from the "
                    "rest; flag whole replies and set `data.train_on: assistant`, or set `data.template`"
                )
        found, following = [], 0
        for own, mark in zip(sequences, marks, strict=True):
            spans, holes = list(own.replies.values()), mark.holes
            if everything:
                # What an earlier sequence has trained is only context here.
                start = spans[0][0] if spans else len(own.text)
                if following < len(laid.numbers):
                    start = mark.starts.get(laid.numbers[following], start) if following else 0
                spans, following = [(start, len(own.text))], max(own.replies, default=0) + 1
                unweighted = [
                    span for at, span in own.replies.items() if not laid.messages[at].get("weight", 1)
                ]
                holes = sorted(holes + unweighted)
            if spans := list(targets.less(spans, holes)) if holes or everything else spans:
                found.append((own.text, spans))
        return found or [(sequences[-1].text, [])], dropped

    def prompt(self, messages: list[Message], tools: Any) -> str:
        """The generation prompt after these messages, as training would give it."""
        asked = self._numbered([*messages, {"role": "assistant", "content": "?"}])
        laid, _ = self._asking._complete(asked, tools)
        return self.template.render(laid.messages[:-1], laid.tools, prompt=True)

    @cached_property
    def _asking(self) -> "Conversations":
        return Conversations(self.template, "last_turn", self.allow_dropping)

    @cached_property
    def _layout(self) -> Layout:
        self.template.ending  # noqa: B018  A template that serves no row is the recipe's fault, not a row's.
        return Layout(self.template)

    @cached_property
    def _calls(self) -> Calls:
        return Calls.of(self.template)

    def _numbered(self, messages: list[Message]) -> Numbered:
        own = self.system and messages[0]["role"] != "system"
        return [*([(0, {"role": "system", "content": self.system})] if own else []), *enumerate(messages, 1)]

    def _complete(self, messages: Numbered, tools: Any) -> tuple[Laid, frozenset[str]]:
        dropped: frozenset[str] = frozenset()
        while True:
            try:
                laid = self._laid(messages, tools, dropped)
                self._check_twin(laid)
                self._check(laid)
                return laid, dropped
            except Lost as lost:
                fault = lost
            except Refused as refusal:
                fault = self._cause(messages, tools, dropped, refusal)
            if fault.kind not in self.allow_dropping or fault.kind in dropped:
                raise fault.with_traceback(None)
            dropped |= {fault.kind}

    def _cause(self, messages: Numbered, tools: Any, dropped: frozenset[str], refusal: Refused) -> Lost:
        """What the template would take the row without, trying first what may be dropped."""
        row = completeness.without(dropped, messages, tools)
        held = [kind for kind in KINDS if completeness.without(dropped | {kind}, messages, tools) != row]
        held.sort(key=lambda kind: kind not in self.allow_dropping)
        calling = [kind for kind in held if kind in ("tool_calls", "tool_results")]
        for tried in filter(None, [*([kind] for kind in held), calling, held]):
            with suppress(BadRow):
                self._laid(messages, tools, dropped | set(tried))
                return Lost(tried[0], f"it says: {refusal.reason}")
        raise refusal

    def _laid(self, numbered: Numbered, tools: Any, dropped: frozenset[str]) -> Laid:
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
        return Laid(messages, numbers, tools, layout.sequences(messages, tools, replies))

    def _check(self, laid: Laid) -> None:
        """A trained reply must be in its own span, and any other message before the next such reply."""
        done, last = 0, laid.sequences[-1].text
        for own in laid.sequences:
            for index, (start, end) in own.replies.items():
                prompt = own.text[:start]
                completeness.check_message(own.text[start:end], laid.messages[index])
                if laid.tools and not done:
                    completeness.check_tools(prompt, laid.tools)
                for message in laid.messages[done:index]:
                    completeness.check_message(prompt, message)
                done = index + 1
        for message in laid.messages[done:] if self.train_on == "all" else ():
            completeness.check_message(last, message)

    def _check_twin(self, laid: Laid) -> None:
        """Text that is left out may be found elsewhere by chance, so each shape of row is tried once."""
        replies = tuple(index for own in laid.sequences for index in own.replies)
        unweighted = tuple(index for index in replies if not laid.messages[index].get("weight", 1))
        shape, count = completeness.shape_of(laid.messages), min(len(laid.tools or ()), 2)
        if (key := (shape, count, replies, unweighted)) not in self._losses:
            if len(self._losses) >= _SHAPES_KEPT:
                self._losses.clear()
            messages, tools = completeness.twin(shape, count)
            for index in unweighted:
                messages[index]["weight"] = 0
            if any(calls for *_, calls in shape):
                messages = [message for _, message in self._calls.adapted(list(enumerate(messages)))]
            self._losses[key] = None
            try:
                self._check(Laid(messages, [], tools, self._layout.sequences(messages, tools, list(replies))))
            except Lost as lost:
                self._losses[key] = lost.with_traceback(None)
            except BadRow:  # The template wants something that only the real row has.
                pass
        if loss := self._losses[key]:
            raise loss.with_traceback(None)
