"""Holds a reply to labels or a JSON Schema, through llguidance."""

import json
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from lm_assets.data.output.json_schema import BadSchema, lark_rule
from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import UserError
from lm_assets.inference.call_syntax import first_tag
from lm_assets.inference.reply_form import ReplyForm
from lm_assets.inference.sampling import Constraint

_GRAMMARS_KEPT = 64


class Constraints:
    """Makes the constraints for one model's replies. They allow what its chat template puts around one."""

    def __init__(self, tokenizer: Any, form: ReplyForm, stops: Iterable[int]) -> None:
        self._tokenizer, self._form, self._stops = tokenizer, form, list(stops)
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def of(self, spec: OutputSpec | None, opened: bool, tools: list[Any] | None = None) -> Constraint | None:
        """`opened` says that the prompt has opened a thought. Raises `BadSchema`."""
        if not spec or tools or not (spec.labels or spec.schema is not None):
            return None
        return self._compiled(spec.identity, opened)

    def _compile(self, identity: str, opened: bool) -> Constraint:
        labels, schema, _, reasoning = json.loads(identity)
        body = " | ".join(map(_text, labels)) if labels else lark_rule(schema)
        before, after = self._form.around_answer
        rules, starts = [f"answer: {body}"], [self._literal(before)]
        if (thought := self._form.around_thought) and (opened or reasoning or self._has_token(thought[0])):
            starts.append(f"{self._literal(thought[0])} thought")
            rules += self._thought(thought[1])
        start = "start: " + " | ".join(f"{words} answer {self._literal(after)}" for words in starts)
        matcher = _library().LLMatcher(self._vocabulary, "\n".join([start, *rules]), log_level=0)
        if matcher.is_error():
            raise BadSchema(f"cannot be used with this tokenizer ({matcher.get_error().splitlines()[0]})")
        return Constraint(matcher)

    def _thought(self, closing: str) -> list[str]:
        """Rules for any text, and then what closes a thought."""
        tag = first_tag(closing)
        rest = self._literal(closing.partition(tag)[2])
        if tag in self._special:
            return [f"thought: /(?s:.*)/ {self._literal(tag)} {rest}"]
        return [f"thought: thinking {rest}", f"thinking[lazy]: /(?s:.*)/ {_text(tag)}"]

    def _has_token(self, marker: str) -> bool:
        """A model whose tokenizer has a token that opens a thought was made to think."""
        return bool(marker.strip()) and first_tag(marker) in self._tokenizer.get_added_vocab()

    def _literal(self, text: str) -> str:
        """Lark for exactly this text, in which a special token's spelling is that token."""
        pieces = filter(None, self._splitter.split(text))
        words = (f"<[{self._special[p]}]>" if p in self._special else _text(p) for p in pieces)
        return " ".join(words)

    @cached_property
    def _vocabulary(self) -> Any:
        return _library().hf.from_tokenizer(self._tokenizer, eos_token=self._stops)

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._tokenizer.get_added_vocab().items()
        return {text: token for text, token in added if self._vocabulary.is_special_token(token)}

    @cached_property
    def _splitter(self) -> re.Pattern[str]:
        spellings = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _library() -> Any:
    try:
        import llguidance
        import llguidance.hf
    except ImportError:
        raise UserError("`output` needs llguidance where the model runs; install it there.") from None
    return llguidance
