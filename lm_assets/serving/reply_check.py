"""Checks a finished reply against what it was held to, since a grammar cannot say all that a schema does."""

import json
from typing import Any

from lm_assets.data.output.json_schema import BadSchema, Schema, compiled_schema, parse_json
from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.inference.strict_tools import BadTool, argument_schemas, holds_content


class ReplyCheck:
    def __init__(self, form: ReplyForm, output: OutputSpec | None, tools: list[Any] | None) -> None:
        """Raises `BadSchema` or `BadTool`."""
        self._form, self._output, self._tools = form, output, tools or []
        self._content = (
            compiled_schema(json.dumps(output.schema)) if output and output.schema is not None else None
        )
        self._arguments: dict[str, Schema | None] = {}
        for name, schema in argument_schemas(output, tools).items():
            try:
                self._arguments[name] = compiled_schema(json.dumps(schema)) if schema else None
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


def _fault(schema: Schema, text: str) -> str | None:
    try:
        return schema.fault(parse_json(text))
    except ValueError:
        return "it is not JSON"
