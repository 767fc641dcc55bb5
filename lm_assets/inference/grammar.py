"""Writes grammars in llguidance's Lark syntax, for one tokenizer."""

import json
import re
from collections.abc import Iterable
from typing import Any

from lm_assets.data.output.json_schema import BadSchema
from lm_assets.errors import UserError, first_line
from lm_assets.inference.call_syntax import first_tag

_ANY = "/(?s:.*)/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)

Branch = tuple[str, str]
"""A fixed text, and the Lark for what follows it."""


def llguidance() -> Any:
    try:
        import llguidance
        import llguidance.hf
    except ImportError:
        raise UserError(
            "`output` and strict tools need llguidance where the model runs; install it there."
        ) from None
    return llguidance


def quoted(text: str) -> str:
    """Lark for this text in ordinary tokens."""
    return json.dumps(text, ensure_ascii=False)


class Vocabulary:
    """A tokenizer as llguidance sees it. No pattern matches a special token, which must be named."""

    def __init__(self, tokenizer: Any, stops: list[int], markers: Iterable[int]) -> None:
        """`markers` are the tokens that the chat template gives a meaning to."""
        try:
            self.compiled = llguidance().hf.from_tokenizer(tokenizer, eos_token=stops)
        except ValueError as error:
            raise BadSchema(f"cannot be used with this tokenizer ({first_line(error)})") from None
        added = tokenizer.get_added_vocab().items()
        self.special = {text: token for text, token in added if self.compiled.is_special_token(token)}
        self.within_reply = set(self.special.values()) - set(stops)
        self.within_text = self.within_reply - set(markers)
        """The special tokens that are part of a reply's text, such as those that a recipe adds."""
        spellings = sorted(self.special, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Plain text and the spellings of special tokens, in turns. The first is plain, and may be empty."""
        return self._splitter.split(text)


class Grammar:
    """Collects rules. Each method returns Lark that can stand in the body of another rule.

    The lexer takes the longest match and never goes back, so no alternative may start with a lexeme that
    is the start of another's.
    """

    def __init__(self, vocabulary: Vocabulary, json_lexemes: bool = False) -> None:
        """With `json_lexemes`, literals are cut as JSON is, so that they can be alternatives to it."""
        self._vocabulary, self._json_lexemes = vocabulary, json_lexemes
        self._names: dict[tuple[str, str], str] = {}
        self._rules: list[str] = []

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Names a body. A `kind` in capitals makes it one lexeme."""
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return self._names[kind, body]

    def literal(self, text: str) -> str:
        """Exactly this text, in which a special token's spelling is that token."""
        special, words = self._vocabulary.special, list[str]()
        for piece in filter(None, self._vocabulary.split(text)):
            lexemes = _JSON_LEXEME.findall(piece) if self._json_lexemes else [piece]
            words += [f"<[{special[piece]}]>"] if piece in special else map(quoted, lexemes)
        return " ".join(words)

    def one_of(self, texts: Iterable[str]) -> str:
        """Any of these texts. One that spells a token which a recipe has added may use that token."""
        vocabulary, options = self._vocabulary, []
        for text in texts:
            tokens = {vocabulary.special[spelling] for spelling in vocabulary.split(text)[1::2]}
            options += [
                quoted(text),
                *([self.literal(text)] if set() < tokens <= vocabulary.within_text else []),
            ]
        return self.rule(" | ".join(options))

    def either(self, branches: list[Branch]) -> str:
        """Any of the branches. A text that starts another is written once for both."""
        options = []
        while branches:
            shared = min((text for text, _ in branches), key=len)
            rests = [(text[len(shared) :], body) for text, body in branches if text.startswith(shared)]
            branches = [branch for branch in branches if not branch[0].startswith(shared)]
            bodies, longer = [body for text, body in rests if not text], [rest for rest in rests if rest[0]]
            bodies += [self.either(longer)] if longer else []
            options.append(f"{self.literal(shared)} ({' | '.join(bodies)})")
        return self.rule(" | ".join(options))

    def text_without(self, tag: str, only_at_start: bool = False) -> str:
        """Any text that does not spell the tag."""
        before = r"/\s*/" if only_at_start else _ANY
        lexeme = self.rule(f"{_ANY} & ~({before} {quoted(tag)} {_ANY})", "TEXT")
        return _interspersed(lexeme, self._vocabulary.within_text)

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker, whose first tag comes nowhere earlier."""
        tag, marker = first_tag(marker), marker.lstrip()
        head, free = self._vocabulary.split(marker)[0], f"{_ANY} & ~({_ANY} {quoted(tag)} {_ANY})"
        if head.startswith(tag):
            head, last = tag, self.rule(f"{_ANY} {quoted(tag)}", "text", "[lazy]")
        else:
            last = self.rule(f"({_ANY} {quoted(head)}) & {free}" if head else free, "TEXT")
        text = _interspersed(self.rule(free, "TEXT"), self._vocabulary.within_text, last)
        return f"{text} {self.literal(marker[len(head) :])}"

    def anything(self) -> str:
        return _interspersed(self.rule(_ANY, "TEXT"), self._vocabulary.within_reply)

    def matcher(self, start: str) -> Any:
        lark = "\n".join([f"start: {start}", *self._rules])
        matcher = llguidance().LLMatcher(self._vocabulary.compiled, lark, log_level=0)
        if matcher.is_error():
            raise BadSchema(f"cannot be used with this model ({matcher.get_error().splitlines()[0][:200]})")
        return matcher


def _interspersed(lexeme: str, tokens: set[int], last: str | None = None) -> str:
    """The lexeme, with any of the tokens between its repeats. The last repeat may be another lexeme."""
    earlier = f"({lexeme} <[{','.join(map(str, sorted(tokens)))}]>)* " if tokens else ""
    return earlier + (last or lexeme)
