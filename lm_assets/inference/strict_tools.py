"""Which replies are held to a grammar, and what each tool's arguments must then fit."""

from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.call_syntax import is_readable_name

Schemas = dict[str, dict[str, Any] | None]
"""By a tool's name, the JSON Schema that its arguments are held to. It is None unless the tool is strict."""


class ToolChoice(NamedTuple):
    required: bool = False
    name: str | None = None
    """The only tool that may be called."""
    parallel: bool = True


class BadTool(BadRow):
    """Calls cannot be held to this tool."""

    @classmethod
    def of(cls, name: str, fault: BadSchema) -> "BadTool":
        return cls(f"the schema of the strict tool `{name}` {fault}")


def offered_tools(asks: dict[str, Any]) -> list[Any] | None:
    """Tools that only the reference shows serve to read a reply. Holding it to them would give the answer."""
    return None if asks.get("tools_from_reference") else asks.get("tools")


def holds_content(spec: OutputSpec | None) -> bool:
    return bool(spec and (spec.labels or spec.schema is not None))


def is_held(spec: OutputSpec | None, tools: list[Any] | None) -> bool:
    """Whether a reply has a constraint: for labels, a schema or a strict tool."""
    return holds_content(spec) or any(_is_strict(tool["function"], spec) for tool in tools or ())


def argument_schemas(spec: OutputSpec | None, tools: list[Any] | None) -> Schemas:
    """Of the tools that a held reply can call. Raises `BadTool`."""
    schemas: Schemas = {}
    for function in (tool["function"] for tool in tools or ()):
        name, strict = function.get("name"), _is_strict(function, spec)
        if isinstance(name, str) and is_readable_name(name):
            schemas.setdefault(name, _schema(name, function.get("parameters") or {}) if strict else None)
        elif strict:
            raise BadTool(f"the strict tool {name!r:.60} needs a name of letters, digits, `_`, `.` and `-`")
    return schemas


def _is_strict(function: dict[str, Any], spec: OutputSpec | None) -> bool:
    return function.get("strict") is True or bool(spec and spec.tool_calls)


def _schema(name: str, parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise BadTool.of(name, BadSchema('does not describe an object; give it "type": "object"'))
    return parameters | {"type": "object"}
