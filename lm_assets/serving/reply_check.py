"""Checks a finished reply against what it was held to, since a grammar cannot say all that a schema does."""

import json
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from lm_assets.data.output.json_schema import BadSchema, Schema, check_schema
from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.inference.strict_tools import BadTool, argument_schemas, holds_content


class ReplyCheck:
    def __init__(self, form: ReplyForm, output: OutputSpec | None, tools: list[Any] | None) -> None:
        """Raises `BadSchema` or `BadTool`."""
        self._form, self._output, self._tools = form, output, tools or []
        self._content = _checked(json.dumps(output.schema)) if output and output.schema is not None else None
        self._arguments: dict[str, Schema | None] = {}
        for name, schema in argument_schemas(output, tools).items():
            try:
                self._arguments[name] = _checked(json.dumps(schema)) if schema else None
            except BadSchema as fault:
                raise BadTool.of(name, fault) from None

    def fits(self, content: str) -> bool:
        """Whether it is one of the labels, or JSON that the schema allows. Without either, any text is."""
        if self._output and self._output.labels:
            return content in self._output.labels
        return not (self._content and _fault(self._content, content))

    def call_fault(self, reply: Parts) -> str | None:
        """What is wrong with the reply's calls, if anything. It completes "The model ..."."""
        for name, arguments in reply.calls:
            if name not in self._arguments:
                return f"called `{name}`, which is not among the tools"
            if (schema := self._arguments[name]) and (fault := _fault(schema, json.dumps(arguments))):
                return f"called `{name}` with arguments that do not fit it: {fault}"
        if reply.cut_off or not self._form.starts_call(reply.content, self._tools):
            return None
        is_answer = holds_content(self._output) and self.fits(reply.content)
        return None if is_answer else "started a tool call, and did not write a valid one"


@lru_cache(maxsize=256)
def _checked(text: str) -> Schema:
    """Its numbers are decimals, since in binary 19.99 is no multiple of 0.01."""
    check_schema(json.loads(text))
    return Schema(json.loads(text, parse_float=Decimal))


def _fault(schema: Schema, text: str) -> str | None:
    with suppress(ValueError, ArithmeticError, RecursionError):
        return schema.fault(json.loads(text, parse_float=_decimal, parse_constant=_decimal))
    return "it is not JSON that can be checked"


def _decimal(text: str) -> Decimal:
    if abs(float(text)) == float("inf"):  # No client could read it.
        raise ValueError(text)
    return Decimal(text)
