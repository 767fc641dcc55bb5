"""Holds a reply to labels, a JSON Schema or its tools, through llguidance."""

import json
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from lm_assets.data.output.json_schema import lark_rule
from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.call_grammar import CallGrammar
from lm_assets.inference.call_syntax import first_tag
from lm_assets.inference.grammar import Branch, Grammar, Vocabulary
from lm_assets.inference.reply_form import ReplyForm
from lm_assets.inference.sampling import Constraint
from lm_assets.inference.strict_tools import BadTool, ToolChoice, argument_schemas, holds_content, is_held

_GRAMMARS_KEPT = 64


class Constraints:
    """Makes the constraints for one model's replies. They allow what its chat template puts around one."""

    def __init__(self, tokenizer: Any, form: ReplyForm, stops: Iterable[int]) -> None:
        self._tokenizer, self._form, self._stops = tokenizer, form, list(stops)
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def of(
        self,
        spec: OutputSpec | None,
        opened: bool,
        tools: list[Any] | None = None,
        choice: ToolChoice | None = None,
    ) -> Constraint | None:
        """None where nothing is held. `opened` says that the prompt has opened a thought.

        With labels or a schema, a reply is either that or calls. Raises `BadSchema` or `BadTool`.
        """
        tools, choice = tools if self._form.calls else None, choice or ToolChoice()
        if not is_held(spec, tools):
            return None
        schemas = {
            name: s for name, s in argument_schemas(spec, tools).items() if choice.name in (None, name)
        }
        if choice.required and not schemas:
            raise BadTool("the tool that must be called needs a name of letters, digits, `_`, `.` and `-`")
        return self._compiled((spec or OutputSpec()).identity, opened, json.dumps(schemas), choice)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._stops, self._form.marker_tokens(self._tokenizer))

    def _compile(self, identity: str, opened: bool, tools: str, choice: ToolChoice) -> Constraint:
        form, (labels, schema, _, reasoning) = self._form, json.loads(identity)
        spec, schemas = OutputSpec(tuple(labels), schema), json.loads(tools)
        bare_calls = bool(schemas and form.calls and form.calls.before_name.startswith("{"))
        grammar = Grammar(self.vocabulary, json_lexemes=bare_calls and schema is not None)
        calls = CallGrammar(grammar, form.calls, schemas, choice.parallel) if form.calls and schemas else None
        answers = [] if calls and choice.required else self._answers(grammar, spec, calls)

        def bodies(before_answer: str, before_call: str) -> list[Branch]:
            return [(before_answer, body) for body in answers] + ([calls.after(before_call)] if calls else [])

        starts = bodies(form.around_answer[0], form.calls.before_name if form.calls else "")
        if calls and answers and not holds_content(spec) and (around := form.around_text_of_call):
            starts.append((around[0], self._text_then(grammar, calls)))
        if thought := form.thought_frame(opened, reasoning or self._thinks):
            tag = first_tag(thought.before_answer)
            rests = bodies(*(text.partition(tag)[2] for text in (thought.before_answer, thought.before_call)))
            starts.append((thought.opening, f"{grammar.text_until(tag)} {grammar.either(rests)}"))
        return Constraint(grammar.matcher(grammar.either(starts)))

    def _answers(self, grammar: Grammar, spec: OutputSpec, calls: CallGrammar | None) -> list[str]:
        """The forms of a reply's content, up to its end. Free text cannot start a call that is not held."""
        form, after = self._form, self._form.around_answer[1]
        if spec.labels:
            return [f"{grammar.one_of(spec.labels)} {grammar.literal(after)}"]
        if spec.schema is not None:
            return [f"{grammar.rule(lark_rule(spec.schema))} {grammar.literal(after)}"]
        assert calls
        if around := form.around_text_of_call:
            text = grammar.text_without(first_tag(around[1]))
        else:
            text = grammar.text_without(min(form.call_tags, key=len), only_at_start=True)
        followed = [self._text_then(grammar, calls)] if around else []
        return [grammar.text_until(after) if after.strip() else text, *followed]

    def _text_then(self, grammar: Grammar, calls: CallGrammar) -> str:
        assert self._form.around_text_of_call
        marker, body = calls.after(self._form.around_text_of_call[1])
        return f"{grammar.text_until(marker)} {body}"

    @cached_property
    def _thinks(self) -> bool:
        """A model whose template shows thoughts, and has a token that opens one, was made to think."""
        opening = (self._form.around_thought or [""])[0]
        return bool(opening.strip()) and first_tag(opening) in self._tokenizer.get_added_vocab()
