"""Text that spells a special token: finding it, keeping it as text, and never doubling a token for it."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from lm_assets.data.records.inline_thoughts import inline
from lm_assets.data.records.record import Message

# A token is disguised by moving its first character to an unused block, which keeps every offset. A hidden
# spelling passes through the template, so its block is Tangut, which `repr` does not escape.
_HIDDEN, _REAL, _BLOCK_SIZE = 0x17000, 0xF0000, 6000


def _moved(token: str, block: int) -> str:
    return chr(block + ord(token[0]) % _BLOCK_SIZE) + token[1:]


def _any_of(tokens: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Spellings:
    """Finds any of some tokens in a text or a conversation."""

    def __init__(self, tokens: list[str], normalized: bool) -> None:
        """With `normalized`, the tokenizer may match a token to look-alikes, such as full-width letters."""
        self.tokens, self.pattern, self._normalized = tokens, _any_of(tokens), normalized
        self.firsts = {token[0] for token in tokens}

    def in_text(self, text: str) -> bool:
        text = text + unicodedata.normalize("NFKC", text) if self._normalized and not text.isascii() else text
        return any(map(text.__contains__, self.firsts)) and bool(self.pattern.search(text))

    def in_conversation(self, messages: list[Message], tools: Any) -> bool:
        """The tags around a reply's reasoning do not count."""
        texts = [repr(tools)] if tools else []
        for message in messages:
            content, parts = message["content"], inline(message)
            texts += [content[part] for part in parts] if parts else [content]
            if len(message) > 2:
                texts += [str(value) for key, value in self.unescaped(message).items() if key != "content"]
        return self.in_text("\0".join(texts))

    def unescaped(self, message: Message) -> Message:
        """Writes out any token that a call's JSON spells with escapes, since the JSON may be parsed later."""
        if not (calls := message.get("tool_calls")):
            return message
        return message | {"tool_calls": [*map(self._unescaped_call, calls)]}

    def _unescaped_call(self, call: dict[str, Any]) -> dict[str, Any]:
        written = call["function"].get("arguments")
        if isinstance(written, str) and ("\\u" in written or "\\/" in written):
            with suppress(ValueError, RecursionError):
                if self.in_text(plain := json.dumps(json.loads(written, strict=False), ensure_ascii=False)):
                    return call | {"function": call["function"] | {"arguments": plain}}
        return call


@dataclass
class SpecialTokens:
    description: str
    """The tokenizer, as JSON."""
    meant: list[str]
    """The added tokens that records are meant to contain."""
    markers: list[str]
    """The tokens that open or end a turn. They count as special even if the tokenizer does not say so."""
    policy: str
    """The value of `data.special_tokens`."""

    def _parsed(self) -> dict[str, Any]:
        parsed = json.loads(self.description) | {"post_processor": None, "truncation": None, "padding": None}
        for token in parsed["added_tokens"]:
            token["special"] |= token["content"] in self.markers
        return parsed

    @cached_property
    def _special(self) -> list[dict[str, Any]]:
        parsed = self._parsed()
        normalizes = bool(parsed["normalizer"])
        special = (token for token in parsed["added_tokens"] if token["special"])
        return [token | {"look_alikes": normalizes and token["normalized"]} for token in special]

    def _spellings(self, tokens: list[str]) -> Spellings:
        wanted = set(tokens)
        return Spellings(tokens, any(t["look_alikes"] for t in self._special if t["content"] in wanted))

    @cached_property
    def watched(self) -> Spellings:
        """The special tokens that a record is not known to mean."""
        tokens = (token["content"] for token in self._special if token["content"].strip())
        return self._spellings([t for t in tokens if t not in self.meant or t in self.markers])

    @cached_property
    def kept_as_text(self) -> Spellings:
        """The tokens that a message cannot write: their spellings become ordinary characters."""
        return self._spellings({"auto": self.markers, "text": self.watched.tokens, "tokens": []}[self.policy])

    def has(self, token: str) -> bool:
        return token in self.watched.tokens or token in self.meant

    def hidden(self, value: Any) -> Any:
        """Disguises each token that is kept as text, so that no template or tokenizer recognises it."""
        if isinstance(value, str):
            return self.kept_as_text.pattern.sub(lambda match: _moved(match[0], _HIDDEN), value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return [self.hidden(item) for item in value] if isinstance(value, list) else value

    def hidden_in_message(self, message: Message) -> Message:
        content, hidden = message["content"], self.hidden(self.kept_as_text.unescaped(message))
        if parts := inline(message):
            thought, answer = parts
            tags = content[: thought.start], content[thought.stop : answer.start]
            hidden["content"] = (
                tags[0] + self.hidden(content[thought]) + tags[1] + self.hidden(content[answer])
            )
        return hidden

    @cached_property
    def _shown(self) -> tuple[re.Pattern[str], dict[str, str]]:
        spellings = {_moved(token, _HIDDEN): token for token in self.kept_as_text.tokens}
        return _any_of(spellings), spellings

    def shown(self, text: str) -> str:
        pattern, spellings = self._shown
        return pattern.sub(lambda match: spellings[match[0]], text)

    def escaped_in(self, text: str) -> bool:
        """Whether a template has written a hidden spelling in a way that cannot be shown again."""
        hidden = [_moved(first, _HIDDEN) for first in self.kept_as_text.firsts]
        return any(escape(first)[1:-1] in text for first in hidden for escape in (json.dumps, ascii))

    def encode(self, text: str) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids and offsets of a text in which hidden spellings are ordinary characters."""
        tokenizer, pattern, real_ids = self._renamed
        renamed = self.shown(pattern.sub(lambda match: _moved(match[0], _REAL), text))
        encoding = tokenizer.encode(renamed, add_special_tokens=False)
        spelled = {token["id"]: token["content"] for token in self._special}
        ids, offsets = list[int](), list[tuple[int, int]]()
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            pieces = [real_ids.get(token, token)]
            # The text may spell a token's other name, or the vocabulary may have it as a word too.
            spelling = spelled.get(pieces[0], "")
            if spelling in self.kept_as_text.tokens and spelling not in text[start:end]:
                letters = tokenizer.encode([*renamed[start:end]], None, True, add_special_tokens=False)
                pieces = letters.ids
            ids += pieces
            offsets += [(start, end)] * len(pieces)
        return np.array(ids, np.uint32), np.array(offsets, np.int64).reshape(-1, 2)

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, re.Pattern[str], dict[Any, int]]:
        """A tokenizer that knows the special tokens only by other names."""
        tokenizer = Tokenizer.from_str(json.dumps(self._parsed()))
        tokenizer.encode_special_tokens = True
        names = {_moved(token["content"], _REAL): token for token in self._special}
        options = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [AddedToken(name, **{k: token[k] for k in options}) for name, token in names.items()]
        )
        real_ids = {tokenizer.token_to_id(name): token["id"] for name, token in names.items()}
        return tokenizer, _any_of(token["content"] for token in self._special), real_ids


def undoubled(message: Message, stops: list[str]) -> Message:
    """Removes a stop token from the end of a message, since the template writes one there too."""
    content = message["content"].rstrip()
    stop = next(filter(content.endswith, stops), None)
    return message | {"content": content.removesuffix(stop)} if stop else message
