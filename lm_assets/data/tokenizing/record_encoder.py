"""Turns records into tokens as a recipe asks. Shards and an evaluation's prompts share this."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.images.media import Media
from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.records import prompts
from lm_assets.data.records.record import ImageInfo, Message, Record, images_of
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.conversation_layout import Conversations, Target, Targets
from lm_assets.data.tokenizing.encoder import Encoder, Ids, span_mask
from lm_assets.data.tokenizing.placeholders import with_placeholders
from lm_assets.data.tokenizing.sides import Side
from lm_assets.data.tokenizing.special_tokens import SpecialTokens, undoubled
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, starts_with_bos
from lm_assets.data.tokenizing.turn_markers import starts_with_message, turn_markers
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
class RecordEncoder:
    """Renders and tokenizes records. Another process can unpickle it without importing torch."""

    conversations: Conversations
    special: SpecialTokens
    opening: dict[str, int]
    closing: dict[str, int]
    """The tokens around a document, by their spelling."""
    images: ImageProcessor | None = None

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
        template = ChatTemplate.of(tokenizer)
        processor = ImageProcessor(images, tokenizer) if images else None
        # Like a turn, an image cannot be forged by a message's text.
        markers = turn_markers(template) + ([processor.marker, processor.placeholder] if processor else [])
        template.takes_images = bool(processor)
        in_template = f"{template.source}{template.variables}"
        meant = [token for token in setup.add_tokens if token not in in_template]
        description = tokenizer.backend_tokenizer.to_str()
        return cls(
            Conversations(template, data.train_on, data.allow_dropping, setup.system),
            SpecialTokens(description, meant, markers, data.special_tokens),
            {tokenizer.bos_token: tokenizer.bos_token_id} if starts_with_bos(tokenizer, data.bos) else {},
            {separator: vocabulary[separator]},
            processor,
        )

    @classmethod
    def for_prompts(
        cls,
        tokenizer: Any,
        added_tokens: Iterable[str] = (),
        special_tokens: Any = "auto",
        allow_dropping: Iterable[Any] = (),
        images: ImageSetup | None = None,
    ) -> "RecordEncoder":
        """An encoder for a loaded tokenizer, whose `prompt` is the one safe way to encode a conversation."""
        data = Data((), special_tokens=special_tokens, allow_dropping=tuple(allow_dropping))
        return cls.of(tokenizer, TokenizerSetup(list(added_tokens), None, None, "auto"), data, images)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.special.description)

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

    def prompt(
        self, messages: list[Message], tools: Any = None, cue: str = "", prefill: str = ""
    ) -> tuple[str, list[int]]:
        """The generation prompt after these messages, as text and as ids. No message can forge a turn.

        `cue` follows it as the template's own text would, and then `prefill`, as a message's would.
        """
        assert not images_of(messages), "Its ids would not say which images it has."
        return self.prompt_with_media(messages, tools, cue, prefill)[:2]

    def prompt_with_media(
        self, messages: list[Message], tools: Any = None, cue: str = "", prefill: str = ""
    ) -> tuple[str, list[int], tuple[Media, ...]]:
        """As `prompt`, for messages that may have images. The text has one marker for each."""
        if images_of(messages) and not self.images:
            raise BadRow("has an image, and the model cannot see", "remove it")
        text, as_text = self._prompt_text(messages, tools)
        ending = cue + self.special.hidden(prefill)
        ((written, _),), images = self._with_placeholders(messages, [(text, [])])
        if as_text or self.special.kept_as_text.in_text(prefill):
            text, ids = self.special.shown(text + ending), self.special.encode(written + ending)[0].tolist()
        else:
            text, ids = (
                text + ending,
                self.encoder.reference.encode(written + ending, add_special_tokens=False).ids,
            )
        return text, ids, self.images.locate(np.array(ids), images[0]) if self.images else ()

    def _with_placeholders(
        self, messages: list[Message], sequences: list[Target]
    ) -> tuple[list[Target], tuple[list[ImageInfo], ...]]:
        if not self.images:
            return sequences, ()
        written, images = zip(*with_placeholders(self.images, messages, sequences), strict=True)
        return list(written), images

    def _prompt_text(self, messages: list[Message], tools: Any) -> tuple[str, bool]:
        messages, tools, hidden = self._guarded(messages, tools)
        text = self.conversations.prompt(messages, tools)
        self._check_unescaped([text] if hidden else [])
        return text[self._doubled_bos(text) :], hidden

    def _spelling_conversation(self, messages: list[Message], tools: Any) -> tuple[Targets, bool]:
        messages, tools, hidden = self._guarded(messages, tools)
        sequences, dropped = self.conversations.with_targets(messages, tools)
        self._check_unescaped([text for text, _ in sequences if hidden])
        return (self._undoubled(messages, tools, sequences), dropped), hidden

    def _guarded(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any, bool]:
        """Hides the spellings that must stay text, and says whether there were any."""
        spellings, bos = self.special.kept_as_text, ""
        if not spellings.in_conversation(messages, tools):
            return messages, tools, False
        if self.special.policy == "auto":
            first, *rest = map(self._without_its_ending, messages)
            bos = self._leading_bos if first["content"].startswith(self._leading_bos) else ""
            messages = [first | {"content": first["content"].removeprefix(bos)}, *rest]
        hidden = spellings.in_conversation(messages, tools)
        first, *rest = map(self.special.hidden_in_message, messages)
        return [first | {"content": bos + first["content"]}, *rest], self.special.hidden(tools), hidden

    def _without_its_ending(self, message: Message) -> Message:
        """A reply that was saved with its end token, and spells no other marker, means that token."""
        plain = undoubled(message, self.conversations.template.stops)
        only = plain["content"].strip() and not self.special.kept_as_text.in_text(plain["content"])
        return plain if only and message["role"] == "assistant" else message

    @cached_property
    def _leading_bos(self) -> str:
        """BOS, if the first message starts the sequence, so that a BOS in front of it opens no turn."""
        template = self.conversations.template
        return template.variables.get("bos_token", "") if starts_with_message(template) else ""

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

    def _doubled_bos(self, text: str) -> int:
        bos = self.conversations.template.variables.get("bos_token") or ""
        return len(bos) if text.startswith(bos * 2) else 0

    def _check_unescaped(self, texts: list[str]) -> None:
        if any(map(self.special.escaped_in, texts)):
            raise BadRow(
                "spells a special token where the chat template escapes text, so it cannot be kept as text",
                "remove it, or set `data.special_tokens: tokens`",
            )
