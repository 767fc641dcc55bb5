"""Turns a conversation into the prompt that a model answers. It needs nothing that a worker lacks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from lm_assets.data.images.media import Media
from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import ImageInfo, Message, images_of
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.conversation_layout import Conversations, Target
from lm_assets.data.tokenizing.placeholders import with_placeholders
from lm_assets.data.tokenizing.special_tokens import SpecialTokens, undoubled
from lm_assets.data.tokenizing.turn_markers import starts_with_message, turn_markers


@dataclass
class PromptEncoder:
    """The one safe way to encode a conversation: no message can forge a turn or an image."""

    conversations: Conversations
    special: SpecialTokens
    images: ImageProcessor | None

    @classmethod
    def for_prompts(
        cls,
        tokenizer: Any,
        added_tokens: Iterable[str] = (),
        special_tokens: str = "auto",
        allow_dropping: Iterable[str] = (),
        images: ImageSetup | None = None,
    ) -> "PromptEncoder":
        """For a loaded tokenizer. The next three are the values of the recipe's keys."""
        template = ChatTemplate.of(tokenizer)
        processor = ImageProcessor(images, tokenizer) if images else None
        markers = turn_markers(template) + ([processor.marker, processor.placeholder] if processor else [])
        template.takes_images = bool(processor)
        in_template = f"{template.source}{template.variables}"
        meant = [token for token in added_tokens if token not in in_template]
        special = SpecialTokens(tokenizer.backend_tokenizer.to_str(), meant, markers, special_tokens)
        return cls(Conversations(template, allow_dropping=tuple(allow_dropping)), special, processor)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It adds, cuts and pads nothing."""
        plain = {"post_processor": None, "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(json.loads(self.special.description) | plain))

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
        as_text = as_text or self.special.kept_as_text.in_text(prefill)
        text = self.special.shown(text + ending) if as_text else text + ending
        ids = self._ids(written + ending, as_text)
        return text, ids, self.images.locate(np.array(ids), images[0]) if self.images else ()

    def through_last_reply(self, messages: list[Message], tools: Any) -> tuple[str, list[int]]:
        """A conversation that ends in a reply, up to its stop token, as training lays it out."""
        messages, tools, as_text = self._guarded(messages, tools)
        text, spans = self.conversations.last_reply(messages, tools)
        text = text[self._doubled_bos(text) : spans[-1][1]]
        ((written, _),), _ = self._with_placeholders(messages, [(text, [])])
        return self.special.shown(text) if as_text else text, self._ids(written, as_text)

    def _ids(self, text: str, has_hidden_spellings: bool) -> list[int]:
        if has_hidden_spellings:
            return self.special.encode(text)[0].tolist()
        return self.tokenizer.encode(text, add_special_tokens=False).ids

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

    def _doubled_bos(self, text: str) -> int:
        bos = self.conversations.template.variables.get("bos_token") or ""
        return len(bos) if text.startswith(bos * 2) else 0

    def _check_unescaped(self, texts: list[str]) -> None:
        if any(map(self.special.escaped_in, texts)):
            raise BadRow(
                "spells a special token where the chat template escapes text, so it cannot be kept as text",
                "remove it, or set `data.special_tokens: tokens`",
            )
