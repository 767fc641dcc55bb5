"""Says whether an argument that was written without quotes is a string, by its tool's whole JSON Schema."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {str: "string", type(None): "null", list: "array", dict: "object", bool: "boolean"}
_ALIASES = {"integer": "number", "int": "number", "float": "number", "str": "string"}
_UNLISTED = "a string that an `enum` or a `const` rules out"
_DEPTH = 16

_Types = set[str] | None
"""None allows any type."""


def typed_argument(parameters: Any, name: str, written: str, literal: Any) -> Any:
    """`written`, or the `literal` that it spells, whichever the function's `parameters` ask for."""
    types = _Schema(parameters, written).types(parameters, name, _DEPTH) or set()
    if literal is None and "null" in types:
        return None
    is_text = "string" in types or (_UNLISTED in types and _type_of(literal) not in types)
    return written if is_text or isinstance(literal, str) else literal


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


class _Schema:
    def __init__(self, root: Any, written: str) -> None:
        self.root, self.written = root, written
        self._known: dict[tuple[int, str | None], _Types] = {}

    def types(self, schema: Any, key: str | None, depth: int) -> _Types:
        """The types that a schema allows, or with `key`, those that it allows for that property."""
        if not (isinstance(schema, dict) and depth):
            return None
        if (id(schema), key) not in self._known:  # References may lead to one schema by very many paths.
            parts = [referred(self.root, schema.get("$ref")), *listed(schema.get("allOf"))]
            limits = [self.types(part, key, depth - 1) for part in parts]
            limits += [self._either(schema.get(word), key, depth - 1) for word in ("anyOf", "oneOf")]
            if key is None:
                limits += self._stated(schema)
            else:
                limits.append(self.types(_property(schema, key), None, depth - 1))
            known = [limit for limit in limits if limit is not None]
            self._known[id(schema), key] = set.intersection(*known) if known else None
        types = self._known[id(schema), key]
        return types | {"null"} if types and key is None and schema.get("nullable") is True else types

    def _either(self, branches: Any, key: str | None, depth: int) -> _Types:
        each = [self.types(branch, key, depth) for branch in listed(branches)]
        return set().union(*filter(None, each)) or None

    def _stated(self, schema: dict[str, Any]) -> list[_Types]:
        names = {_ALIASES.get(name, name) for name in map(str, listed(schema.get("type")))}
        if "string" in names:
            names.add(_UNLISTED)
        members = [schema["const"]] if "const" in schema else listed(schema.get("enum"))
        types = {_UNLISTED if isinstance(member, str) else _type_of(member) for member in members}
        if self.written in members:
            types.add("string")
        return [names or None, types or None]


def referred(root: Any, reference: Any) -> Any:
    """What a `$ref` within the schema points to. Nothing is fetched."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    target = root
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target
    return None


def _property(schema: dict[str, Any], key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
