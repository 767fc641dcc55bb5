"""Converts tool definitions and calls to OpenAI's form, which chat templates take."""

from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import as_structure


def definitions(tools: Any) -> list[dict[str, Any]] | None:
    tools = as_structure(tools, "tools") or []
    if isinstance(tools, dict):  # Bedrock's `toolConfig`, or one tool alone.
        tools = tools.get("tools", [tools])
    if isinstance(tools, list):
        tools = [as_structure(tool, "tools") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("its tools are not a list of objects", "mend or remove them")
    normalized = []
    for tool in tools:
        declared = tool.get("functionDeclarations") or tool.get("function_declarations") or [tool]
        if not (isinstance(declared, list) and all(isinstance(function, dict) for function in declared)):
            raise BadRow("its function declarations are not a list of objects", "mend or remove them")
        normalized += [_wrapped(_with_parameters(function)) for function in declared]
    return normalized or None


def calls(written: Any, where: str) -> list[dict[str, Any]]:
    written = as_structure(written, "tool_calls") or []
    listed = written if isinstance(written, list) else [written]
    if not all(isinstance(call, dict) and _wrapped(call)["function"].get("name") for call in listed):
        raise BadRow(f"{where} has a tool call with no function name", "add it")
    return [_wrapped(_with_arguments(call)) for call in listed]


def call(name: Any, arguments: Any, identifier: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return ({"id": identifier} if identifier else {}) | {"type": "function", "function": function}


def _wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    return entry if isinstance(entry.get("function"), dict) else {"type": "function", "function": entry}


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    tool = tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool
    for key in ("input_schema", "inputSchema", "parametersJsonSchema"):
        if isinstance(schema := tool.get(key), dict) and "parameters" not in tool:
            schema = schema["json"] if schema.keys() == {"json"} else schema
            return {name: value for name, value in tool.items() if name != key} | {"parameters": schema}
    return tool


def _with_arguments(written: dict[str, Any]) -> dict[str, Any]:
    for key in ("args", "input", "parameters"):
        if key in written and "name" in written and "arguments" not in written:
            return call(written["name"], written[key], written.get("id"))
    return written
