"""The tools and the reference calls of a row that was read as a prompt, whose record keeps only text."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import tools
from lm_assets.data.records.conversations import conversation
from lm_assets.data.records.fields import field_name
from lm_assets.data.records.record import as_structure
from lm_assets.data.records.shapes import is_messages
from lm_assets.inference.reply_form import Parts


def reference_of(text: str | None, fields: dict[str, Any]) -> Parts:
    """A row's own reply: its text, and the calls that the row's conversation ends in."""
    reference = Parts.of({"role": "assistant", "content": text or ""})
    for value in _structures(fields).values():
        with suppress(BadRow):
            turns = conversation(value, "", None, set()).messages if is_messages(value) else None
            if turns and turns[-1].get("tool_calls") and turns[-1]["content"].strip() == (text or "").strip():
                return replace(reference, calls=Parts.of(turns[-1]).calls)
    return reference


def tools_of(fields: dict[str, Any]) -> list[Any] | None:
    """The tool definitions among a row's fields, whatever their field is called."""
    for name, value in _structures(fields).items():
        with suppress(BadRow):
            definitions = tools.definitions(value) or []
            is_usual = field_name(name) in ("tools", "functions")
            if definitions and all(_is_definition(tool["function"], is_usual) for tool in definitions):
                return definitions
    return None


def callable_tools(offered: list[Any] | None, reference: Parts) -> list[Any] | None:
    """The tools by which a reply's calls are read. Where a row offers none, its reference shows them."""
    shown = [
        {"name": name, "parameters": {"properties": _string_properties(arguments)}}
        for name, arguments in reference.calls
    ]
    return offered or tools.definitions(shown)


def _string_properties(arguments: Any) -> dict[str, Any]:
    named = arguments.items() if isinstance(arguments, dict) else ()
    return {key: {"type": "string"} for key, value in named if isinstance(value, str)}


def _is_definition(function: dict[str, Any], in_usual_field: bool) -> bool:
    schema = function.get("parameters")
    has_schema = isinstance(schema, dict) and ("properties" in schema or schema.get("type") == "object")
    return "name" in function and (in_usual_field or has_schema)


def _structures(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that hold a list or an object, which a table's cell does as JSON."""
    values = {}
    for name, value in fields.items():
        with suppress(BadRow):
            is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
            values[name] = as_structure(value, name) if is_json else value
    return {name: value for name, value in values.items() if isinstance(value, list | dict)}
