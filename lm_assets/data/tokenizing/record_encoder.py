"""Turns records into tokens as a recipe asks. Shards and an evaluation's prompts share this."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.limits import BadRow
from lm_assets.data.records import prompts
from lm_assets.data.records.record import Message, Record
from lm_assets.data.tokenizing.chat_template import ANSWER, QUESTION, ChatTemplate
from lm_assets.data.tokenizing.conversation_layout import Conversations, Target, Targets
from lm_assets.data.tokenizing.encoder import Encoder, Ids, span_mask
from lm_assets.data.tokenizing.sides import Side
from lm_assets.data.tokenizing.special_tokens import SpecialTokens, undoubled
from lm_assets.data.tokenizing.thoughts import CLOSE, OPEN
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, starts_with_bos
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Data

Tokens = tuple[Ids, NDArray[np.bool_] | None]
"""A sequence's ids, and its loss mask unless it is a document."""


class RenderedRecord(NamedTuple):
    """A record as text. A document is one sequence, with no spans."""

    sequences: list[Target]
    chat: bool
    spells_special: bool
    dropped: frozenset[str] = frozenset()
    sides: tuple[Side, ...] = ()
    """One for each sequence of a pair or a thumb."""
    context: str | None = None
    """For a prompt: its messages, reference and fields, which rewards receive."""


@dataclass
class RecordEncoder:
    """Renders and tokenizes records. Another process can unpickle it without importing torch."""

    conversations: Conversations
    special: SpecialTokens
    as_text: bool
    opening: dict[str, int]
    closing: dict[str, int]
    """The tokens around a document, by their spelling."""

    @classmethod
    def of(cls, tokenizer: Any, setup: TokenizerSetup, data: Data) -> "RecordEncoder":
        separator = {"eos": tokenizer.eos_token, "bos": tokenizer.bos_token}.get(
            data.separator, data.separator
        )
        if separator not in (vocabulary := tokenizer.get_vocab()):
            raise UserError(
                f"data.separator: the tokenizer has no token `{data.separator}`; "
                "use `eos`, or list it in `model.add_tokens`."
            )
        template = ChatTemplate.of(tokenizer)
        in_template = f"{template.source}{template.variables}"
        meant = [token for token in setup.add_tokens if token not in in_template]
        chat = template.probe(ANSWER, QUESTION, ANSWER)
        markers = [token for token in template.added_tokens if token in chat and token not in (OPEN, CLOSE)]
        return cls(
            Conversations(template, data.train_on, data.allow_dropping, setup.system),
            SpecialTokens(tokenizer.backend_tokenizer.to_str(), meant, markers),
            data.special_tokens == "text",
            {tokenizer.bos_token: tokenizer.bos_token_id} if starts_with_bos(tokenizer, data.bos) else {},
            {separator: vocabulary[separator]},
        )

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.special.description)

    def rendered(self, record: Record) -> RenderedRecord:
        if not record.messages:
            spells_special = self.special.in_text(text := record.text or "")
            return RenderedRecord([(self._document(text, spells_special), [])], False, spells_special)
        if record.fields:
            return self._prompt_only(record)
        answers = {Side.CHOSEN: record.chosen, Side.REJECTED: record.rejected}
        by_side = {side: turns for side, turns in answers.items() if turns} or {Side.NONE: record.messages}
        spells_special = any(self.special.in_conversation(turns, record.tools) for turns in by_side.values())
        sequences, dropped, sides = list[Target](), frozenset[str](), tuple[Side, ...]()
        for side, messages in by_side.items():
            added, lost = self._conversation(messages, record.tools, spells_special)
            sequences, dropped = sequences + added, dropped | lost
            sides += () if side == Side.NONE else (side,) * len(added)
        return RenderedRecord(sequences, True, spells_special, dropped, sides)

    def _prompt_only(self, record: Record) -> RenderedRecord:
        messages, tools = prompts.prompt_and_reference(record)[0], record.tools
        spells_special = self.special.in_conversation(messages, tools)
        hide = spells_special and self.as_text
        text = self.conversations.prompt(*self._hidden(messages, tools) if hide else (messages, tools))
        sequences: list[Target] = [(text[self._doubled_bos(text) :], [])]
        sequences = self._unescaped(sequences) if hide else sequences
        return RenderedRecord(sequences, True, spells_special, context=prompts.context(record))

    def _conversation(self, messages: list[Message], tools: Any, spells_special: bool) -> Targets:
        if spells_special and self.as_text:
            sequences, dropped = self.conversations.with_targets(*self._hidden(messages, tools))
            return self._unescaped(sequences), dropped
        sequences, dropped = self.conversations.with_targets(messages, tools)
        return self._undoubled(messages, tools, sequences) if spells_special else sequences, dropped

    def _hidden(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        return [*map(self.special.hidden_in_message, messages)], self.special.hidden(tools)

    def encoded(self, records: list[RenderedRecord]) -> tuple[list[list[Tokens]], int]:
        """Each record's tokenized sequences, and how many sequences needed the slow backend."""
        usual = [record for record in records if not (record.spells_special and self.as_text)]
        texts = [record.sequences[0][0] for record in usual if not record.chat]
        chats = [sequence for record in usual if record.chat for sequence in record.sequences]
        plain, fast = self.encoder.ids(texts)
        masked, fast_chats = self.encoder.masked(*map(list, zip(*chats, strict=True))) if chats else ([], 0)
        documents, conversations = iter(plain), iter(masked)

        def tokens(record: RenderedRecord) -> list[Tokens]:
            if record.spells_special and self.as_text:
                return [self._as_text(sequence, record.chat) for sequence in record.sequences]
            return [next(conversations) if record.chat else (next(documents), None) for _ in record.sequences]

        return list(map(tokens, records)), len(texts) + len(chats) - fast - fast_chats

    def prompt(self, messages: list[Message], tools: Any, cue: str) -> tuple[str, list[int]]:
        """The generation prompt after these messages and then `cue`, as text and as ids."""
        if self.as_text and self.special.in_conversation(messages, tools):
            text = self.conversations.prompt(*self._hidden(messages, tools)) + cue
            return self.special.shown(text), self.special.encode(text)[0].tolist()
        text = self.conversations.prompt(messages, tools) + cue
        text = text[self._doubled_bos(text) :]
        return text, self.encoder.reference.encode(text, add_special_tokens=False).ids

    def _as_text(self, sequence: Target, chat: bool) -> Tokens:
        ids, offsets = self.special.encode(sequence[0])
        return ids, span_mask(offsets[:, 0], offsets[:, 1], sequence[1]) if chat else None

    def _document(self, text: str, spells_special: bool) -> str:
        """A document's text, without any BOS or separator that is added to it anyway."""
        text = self.special.hidden(text) if spells_special and self.as_text else text
        for token in self.opening:
            text = text.removeprefix(token)
        (separator,) = self.closing
        return (
            text.removesuffix(separator) if text.endswith(separator) and self.special.has(separator) else text
        )

    def _undoubled(self, messages: list[Message], tools: Any, sequences: list[Target]) -> list[Target]:
        """Keeps one BOS or end-of-turn token where both the row's text and the template have it."""
        stops = self.conversations.template.stops
        twice = re.compile("|".join(rf"{stop}\s*{stop}" for stop in map(re.escape, stops)))
        if any(twice.search(text) for text, _ in sequences):
            sequences = self.conversations.with_targets([undoubled(m, stops) for m in messages], tools)[0]
        cuts = [self._doubled_bos(text) for text, _ in sequences]
        return [
            (text[cut:], [(max(start - cut, 0), end - cut) for start, end in spans])
            for cut, (text, spans) in zip(cuts, sequences, strict=True)
        ]

    def _doubled_bos(self, text: str) -> int:
        bos = self.conversations.template.variables.get("bos_token") or ""
        return len(bos) if text.startswith(bos * 2) else 0

    def _unescaped(self, sequences: list[Target]) -> list[Target]:
        if any(self.special.escaped_in(text) for text, _ in sequences):
            raise BadRow(
                "spells a special token where the chat template escapes text, so it cannot be kept as text",
                "remove it, or set `data.special_tokens: tokens`",
            )
        return sequences
