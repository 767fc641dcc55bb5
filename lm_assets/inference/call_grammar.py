"""The grammar of tool calls, in the syntax of a chat template.

Arguments that are one JSON object are held to their whole schema. Those between tags are held to their
names, and their values to all but a string's length and pattern. Any other form is free after the name.
"""

import json
from collections.abc import Iterator
from typing import Any

from lm_assets.data.output.json_schema import BadSchema, decoding_fault, lark_rule
from lm_assets.inference.argument_types import listed, referred
from lm_assets.inference.call_syntax import FIRST, CallSyntax, Endings, Tags
from lm_assets.inference.grammar import Branch, Grammar, quoted
from lm_assets.inference.strict_tools import BadTool, Schemas

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
_MOST_ALTERNATIVES = 256


class CallGrammar:
    def __init__(self, grammar: Grammar, syntax: CallSyntax, schemas: Schemas, parallel: bool) -> None:
        """Raises `BadTool`."""
        self._grammar, self._syntax, self._parallel = grammar, syntax, parallel
        # The quote that opens a name goes with it, since JSON has a string as one lexeme.
        self._quote = '"' if syntax.before_name.endswith('"') else ""
        grammar.define("calls", " | ".join(self._call(name, schema) for name, schema in schemas.items()))

    def after(self, text: str) -> Branch:
        """The calls, after all the text that comes before the first one's name."""
        return text.removesuffix(self._quote), "calls"

    def _call(self, name: str, schema: dict[str, Any] | None) -> str:
        grammar, syntax, spelling = self._grammar, self._syntax, self._syntax.spelling
        if schema and (fault := decoding_fault(schema)):
            raise BadTool.of(name, BadSchema(f"asks for what decoding cannot be held to ({fault})"))
        if spelling.sorts_keys:  # The model has learned to write them in that order.
            schema = json.loads(json.dumps(schema, sort_keys=True))

        def named(text: str) -> str:
            return grammar.literal(self._quote + name + text.replace(FIRST, name))

        if syntax.is_json:
            arguments = grammar.rule(lark_rule(schema or {"type": "object"}))
            return f"{named(spelling.opening)} {arguments} {self._ending(name, spelling.endings)}"
        if not (spelling.tags and schema and _lists_its_keys(schema)):
            return f"{named(syntax.after_name)} {grammar.anything()}"
        forms = []
        if members := self._members(spelling.tags, schema):
            forms.append(f"{named(spelling.opening)} {members} {self._ending(name, spelling.endings)}")
        if not schema.get("required"):
            last, another = (self._quote + name + text for text in spelling.empty)
            forms.append(self._ending(name, Endings(last, spelling.empty.another and another)))
        return " | ".join(forms)

    def _ending(self, name: str, endings: Endings) -> str:
        last, another = (text.replace(FIRST, name) for text in endings)
        options = [self._grammar.literal(last) or '""']
        if another and self._parallel:
            options.append(f"{self._grammar.literal(self.after(another)[0])} calls")
        return self._grammar.rule(" | ".join(options))

    def _members(self, tags: Tags, schema: dict[str, Any]) -> str:
        """One argument or more, in the schema's order and with all that are required."""
        grammar, first, rest = self._grammar, "", ""
        for key, inner in reversed(schema["properties"].items()):
            member = grammar.either([*self._values(tags, key, inner, schema)])
            optional = key not in schema.get("required", ())
            first = grammar.rule(f"{member} {rest}" + (f" | {first}" if optional and first else ""))
            rest = grammar.rule(f"({grammar.literal(tags.separator)} {member}){'?' * optional} {rest}")
        return first

    def _values(self, tags: Tags, key: str, schema: Any, root: dict[str, Any]) -> Iterator[Branch]:
        """Each way to write one argument, up to the tag that closes it."""
        grammar, closing = self._grammar, self._grammar.literal(tags.closing)
        as_text, as_value = key + tags.before_text, key + tags.before_value
        for option in _alternatives(schema, root):
            members = [option["const"]] if "const" in option else option.get("enum", [])
            types = [] if members else listed(option.get("type")) or _TYPES
            for member in [*members, *[True, False] * ("boolean" in types), *[None] * ("null" in types)]:
                if isinstance(member, str):
                    yield as_text, f"{quoted(member)} {closing}"
                else:  # Some templates write `True` and `None`.
                    spellings = [json.dumps(member, ensure_ascii=False), str(member)]
                    yield as_value, f"{grammar.one_of(spellings)} {closing}"
            if "string" in types:
                yield as_text, grammar.text_until(tags.closing)
            if others := [name for name in types if name not in ("string", "boolean", "null")]:
                definitions = {word: root[word] for word in ("$defs", "definitions") if word in root}
                held = option | definitions | {"type": others}
                value = grammar.rule(lark_rule({"type": others} if decoding_fault(held) else held))
                yield as_value, f"{value} {closing}"


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    """Whether `properties` alone says which arguments there are."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or _COMBINING & schema.keys():
        return False
    closed = bool(properties) or schema.get("additionalProperties") is False
    return closed and properties.keys() >= set(schema.get("required", ()))


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Schemas without references or choices at their top, which together allow all that this one does."""
    simple, pending = [], [schema]
    for option in pending:
        if len(pending) > _MOST_ALTERNATIVES or not isinstance(option, dict):
            return [{}]
        if "$ref" in option:
            pending.append(referred(root, option["$ref"]))
        elif branches := option.get("anyOf") or option.get("oneOf") or option.get("allOf", [])[:1]:
            pending += branches
        else:
            simple.append(option)
    return simple
