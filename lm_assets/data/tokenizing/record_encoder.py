"""Turns records into tokens as a recipe asks. Shards and an evaluation's questions share this."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lm_assets.data.images.media import Media
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.records import prompts
from lm_assets.data.records.record import ImageInfo, Message, Record
from lm_assets.data.tokenizing.conversation_layout import Target, Targets
from lm_assets.data.tokenizing.encoder import Encoder, Ids, span_mask
from lm_assets.data.tokenizing.prompt_encoder import PromptEncoder
from lm_assets.data.tokenizing.sides import Side
from lm_assets.data.tokenizing.special_tokens import undoubled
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
    as_text: bool
    """Whether it has hidden spellings, which are tokenized as ordinary characters."""
    dropped: frozenset[str] = frozenset()
    sides: tuple[Side, ...] = ()
    """One for each sequence of a pair or a thumb."""
    context: str | None = None
    """For a prompt: its messages, reference and fields, which rewards receive."""
    images: tuple[list[ImageInfo], ...] = ()
    """Those of each sequence, where the encoder takes images."""


@dataclass
class RecordEncoder(PromptEncoder):
    """Renders and tokenizes records. Another process can unpickle it without importing torch."""

    opening: dict[str, int]
    closing: dict[str, int]
    """The tokens around a document, by their spelling."""

    @classmethod
    def of(
        cls, tokenizer: Any, setup: TokenizerSetup, data: Data, images: ImageSetup | None = None
    ) -> "RecordEncoder":
        separator = {"eos": tokenizer.eos_token, "bos": tokenizer.bos_token}.get(
            data.separator, data.separator
        )
        if separator not in (vocabulary := tokenizer.get_vocab()):
            raise UserError(
                f"data.separator: the tokenizer has no token `{data.separator}`; "
                "use `eos`, or list it in `model.add_tokens`."
            )
        common = PromptEncoder.for_prompts(
            tokenizer, setup.add_tokens, data.special_tokens, data.allow_dropping, images
        )
        return cls(
            replace(common.conversations, train_on=data.train_on, system=setup.system),
            common.special,
            common.images,
            {tokenizer.bos_token: tokenizer.bos_token_id} if starts_with_bos(tokenizer, data.bos) else {},
            {separator: vocabulary[separator]},
        )

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.special.description)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.reference

    def rendered(self, record: Record) -> RenderedRecord:
        if not record.messages:
            spells_special = self.special.watched.in_text(text := record.text or "")
            as_text = spells_special and self.special.policy == "text"
            return RenderedRecord([(self._document(text, as_text), [])], False, spells_special, as_text)
        if record.fields:
            messages, tools = prompts.prompt_and_reference(record)[0], record.tools
            spells_special = self.special.watched.in_conversation(messages, tools)
            text, as_text = self._prompt_text(messages, tools)
            asked, images = self._with_placeholders(messages, [(text, [])])
            return RenderedRecord(
                asked, True, spells_special, as_text, context=prompts.context(record), images=images
            )
        answers = {Side.CHOSEN: record.chosen, Side.REJECTED: record.rejected}
        by_side = {side: turns for side, turns in answers.items() if turns} or {Side.NONE: record.messages}
        watched, tools = self.special.watched, record.tools
        spells_special = any(watched.in_conversation(turns, tools) for turns in by_side.values())
        sequences, dropped, sides, as_text = list[Target](), frozenset[str](), tuple[Side, ...](), False
        shown: tuple[list[ImageInfo], ...] = ()
        for side, messages in by_side.items():
            if spells_special:
                (added, lost), hidden = self._spelling_conversation(messages, tools)
                as_text |= hidden
            else:
                added, lost = self.conversations.with_targets(messages, tools)
            added, images = self._with_placeholders(messages, added)
            sequences, dropped, shown = sequences + added, dropped | lost, shown + images
            sides += () if side == Side.NONE else (side,) * len(added)
        return RenderedRecord(sequences, True, spells_special, as_text, dropped, sides, images=shown)

    def located(self, record: RenderedRecord, tokens: list[Tokens]) -> list[tuple[Ids, tuple[Media, ...]]]:
        """Each of a record's sequences as ids, with where its images lie."""
        assert self.images
        images = record.images or [list[ImageInfo]()] * len(tokens)
        return [(ids, self.images.locate(ids, own)) for (ids, _), own in zip(tokens, images, strict=True)]

    def encoded(self, records: list[RenderedRecord]) -> tuple[list[list[Tokens]], int]:
        """Each record's tokenized sequences, and how many sequences needed the slow backend."""
        usual = [record for record in records if not record.as_text]
        texts = [record.sequences[0][0] for record in usual if not record.chat]
        chats = [sequence for record in usual if record.chat for sequence in record.sequences]
        plain, fast = self.encoder.ids(texts)
        masked, fast_chats = self.encoder.masked(*map(list, zip(*chats, strict=True))) if chats else ([], 0)
        documents, conversations = iter(plain), iter(masked)

        def tokens(record: RenderedRecord) -> list[Tokens]:
            if record.as_text:
                return [self._as_text(sequence, record.chat) for sequence in record.sequences]
            return [next(conversations) if record.chat else (next(documents), None) for _ in record.sequences]

        return list(map(tokens, records)), len(texts) + len(chats) - fast - fast_chats

    def _spelling_conversation(self, messages: list[Message], tools: Any) -> tuple[Targets, bool]:
        messages, tools, hidden = self._guarded(messages, tools)
        sequences, dropped = self.conversations.with_targets(messages, tools)
        self._check_unescaped([text for text, _ in sequences if hidden])
        return (self._undoubled(messages, tools, sequences), dropped), hidden

    def _as_text(self, sequence: Target, chat: bool) -> Tokens:
        ids, offsets = self.special.encode(sequence[0])
        return ids, span_mask(offsets[:, 0], offsets[:, 1], sequence[1]) if chat else None

    def _document(self, text: str, as_text: bool) -> str:
        """A document's text, without any BOS or separator that is added to it anyway."""
        text = self.special.hidden(text) if as_text else text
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
