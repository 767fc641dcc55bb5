"""Text that spells a special token: finding it, keeping it as text, and never doubling a token for it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.thoughts import inline

# A token is disguised by moving its first character to a private-use plane, which keeps every offset.
_HIDDEN, _REAL = 0x100000, 0xF0000


def _moved(token: str, plane: int) -> str:
    return chr(plane + ord(token[0]) % 0xFFFE) + token[1:]


def _any_of(tokens: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@dataclass
class SpecialTokens:
    description: str
    """The tokenizer, as JSON."""
    meant: list[str]
    """The added tokens that records are meant to contain."""
    markers: list[str]
    """The tokens that mark a turn. They count as special even if the tokenizer does not say so."""

    def _parsed(self) -> dict[str, Any]:
        parsed = json.loads(self.description) | {"post_processor": None, "truncation": None, "padding": None}
        for token in parsed["added_tokens"]:
            token["special"] |= token["content"] in self.markers
        return parsed

    @cached_property
    def _special(self) -> list[dict[str, Any]]:
        return [token for token in self._parsed()["added_tokens"] if token["special"]]

    @cached_property
    def _watched(self) -> list[str]:
        tokens = (token["content"] for token in self._special)
        return [token for token in tokens if token.strip() and token not in self.meant]

    @cached_property
    def _spelling(self) -> re.Pattern[str]:
        return _any_of(self._watched)

    @cached_property
    def _firsts(self) -> set[str]:
        return {token[0] for token in self._watched}

    def has(self, token: str) -> bool:
        return token in self._watched or token in self.meant

    def in_text(self, text: str) -> bool:
        return any(map(text.__contains__, self._firsts)) and bool(self._spelling.search(text))

    def in_conversation(self, messages: list[Message], tools: Any) -> bool:
        """Whether a conversation spells a special token, other than the tags around a reply's reasoning."""
        texts = [repr(tools)] if tools else []
        for message in messages:
            content, parts = message["content"], inline(message)
            texts += [content[part] for part in parts] if parts else [content]
            if len(message) > 2:
                texts += [str(value) for key, value in message.items() if key != "content"]
        return self.in_text("\0".join(texts))

    def hidden(self, value: Any) -> Any:
        """Disguises each special token in a value, so that no template or tokenizer recognises it."""
        if isinstance(value, str):
            return self._spelling.sub(lambda match: _moved(match[0], _HIDDEN), value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return [self.hidden(item) for item in value] if isinstance(value, list) else value

    def hidden_in_message(self, message: Message) -> Message:
        content, hidden = message["content"], self.hidden(message)
        if parts := inline(message):
            thought, answer = parts
            tags = content[: thought.start], content[thought.stop : answer.start]
            hidden["content"] = (
                tags[0] + self.hidden(content[thought]) + tags[1] + self.hidden(content[answer])
            )
        return hidden

    @cached_property
    def _shown(self) -> tuple[re.Pattern[str], dict[str, str]]:
        spellings = {_moved(token, _HIDDEN): token for token in self._watched}
        return _any_of(spellings), spellings

    def shown(self, text: str) -> str:
        pattern, spellings = self._shown
        return pattern.sub(lambda match: spellings[match[0]], text)

    def escaped_in(self, text: str) -> bool:
        """Whether a template has written a hidden spelling in a way that cannot be shown again."""
        hidden = [_moved(first, _HIDDEN) for first in self._firsts]
        return any(escape(first)[1:-1] in text for first in hidden for escape in (json.dumps, ascii))

    def encode(self, text: str) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids and offsets of a text in which hidden spellings are ordinary characters."""
        tokenizer, pattern, real_ids = self._renamed
        text = self.shown(pattern.sub(lambda match: _moved(match[0], _REAL), text))
        encoding = tokenizer.encode(text, add_special_tokens=False)
        ids = np.array([real_ids.get(token, token) for token in encoding.ids], np.uint32)
        return ids, np.array(encoding.offsets, np.int64).reshape(-1, 2)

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
