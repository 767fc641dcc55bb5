"""Checks JSON Schemas, and writes a value as a model that is held to one would write it."""

import json
from contextlib import suppress
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from lm_assets.data.limits import BadRow, check_nesting
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK

MAX_SCHEMA_BYTES = 1_000_000
# Free white space would let a model write nothing else until its limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class BadSchema(Exception):
    """Its message completes "the schema ..."."""


def parse_json(text: str) -> Any:
    """Raises `ValueError` unless the text is one JSON value. NaN and Infinity are none."""

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is no JSON number")

    try:
        check_nesting(value := json.loads(text, parse_constant=refuse))
    except (RecursionError, BadRow):
        raise ValueError("it is nested too deeply") from None
    return value


def read_schema(path: Path, key: str) -> dict[str, Any]:
    """Reads a schema, alone or within OpenAI's `response_format`. `key` is the option that names the file."""
    try:
        if path.stat().st_size > MAX_SCHEMA_BYTES:
            raise UserError(f"{key}: {path.name} is over the limit of {MAX_SCHEMA_BYTES:,} bytes.")
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{key}: {path} cannot be read ({error.strerror}); mend the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{key}: {path.name} is not valid JSON ({first_line(error)}); mend it.") from None
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    try:
        check_schema(schema)
    except BadSchema as fault:
        raise UserError(f"{key}: {path.name} {fault}.") from None
    if not schema.keys() & {
        "type",
        "properties",
        "items",
        "enum",
        "const",
        "$ref",
        "anyOf",
        "oneOf",
        "allOf",
    }:
        raise UserError(
            f"{key}: {path.name} allows any answer, so it may be an example and not a JSON Schema; "
            'start it with {"type": "object", "properties": {...}}.'
        )
    return schema


def check_schema(schema: Any) -> None:
    """Raises `BadSchema` unless it is a JSON Schema that decoding can be held to."""
    with IMPORT_LOCK:
        from jsonschema import SchemaError

    if not isinstance(schema, dict):
        raise BadSchema("is not a JSON object")
    try:
        check_nesting(schema)
        _in_decimals(schema)
        _validator_type(schema).check_schema(schema)
    except BadRow as fault:
        raise BadSchema(fault.cause) from None
    except ValueError:
        raise BadSchema("has a number that is not finite") from None
    except SchemaError as error:
        raise BadSchema(f"is not a valid JSON Schema, at {error.json_path}: {error.message[:200]}") from None
    if reason := decoding_fault(schema):
        raise BadSchema(f"asks for what decoding cannot be held to ({reason}); leave that out")


def decoding_fault(schema: dict[str, Any]) -> str:
    """Why llguidance cannot follow the schema, or nothing."""
    with IMPORT_LOCK:
        from llguidance import LLMatcher

    text = LLMatcher.validate_grammar(f"start: {lark_rule(schema)}")
    return text.strip().partition("\n")[0].split("): ", 1)[-1][:200]


def lark_rule(schema: dict[str, Any]) -> str:
    """The body of a rule in llguidance's Lark syntax that matches the schema's values."""
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


class Schema:
    """A schema that `check_schema` has passed."""

    def __init__(self, schema: dict[str, Any]) -> None:
        with IMPORT_LOCK:
            from referencing import Registry

        # Without a registry of its own, the validator would fetch any URL that a `$ref` names.
        self._validator = _validator_type(schema)(_in_decimals(schema), registry=Registry())
        self._root = schema

    def fault(self, value: Any) -> str | None:
        """Why the value does not fit, if it does not."""
        with IMPORT_LOCK:
            from jsonschema.exceptions import best_match

        try:
            if not (error := best_match(self._validator.iter_errors(_in_decimals(value)))):
                return None
        except (ValueError, ArithmeticError):
            return "a number is too large"
        place = ".".join(map(str, error.absolute_path))
        return f"{f'at `{place}`, ' if place else ''}{error.message[:200]}"

    def written(self, value: Any) -> str:
        """The value as JSON, with its keys in the schema's order. Raises `ValueError` if it does not fit."""
        if fault := self.fault(value := self._arranged(value, self._root)):
            raise ValueError(fault)
        encoded = (text := json.dumps(value, ensure_ascii=False)).encode(errors="replace")
        matcher = self._matcher.deep_copy()
        if (taken := matcher.try_consume_tokens(list(encoded))) < len(encoded) or not matcher.is_accepting():
            place = encoded[max(taken - 40, 0) : taken + 10].decode(errors="ignore")
            raise ValueError(f"a `format` or the like is not met near {place!r}")
        return text

    @cached_property
    def _matcher(self) -> Any:
        """Decoding asserts more than the validator does, such as each `format`."""
        with IMPORT_LOCK:
            from llguidance import LLMatcher

        return LLMatcher(_byte_tokenizer(), f"start: {lark_rule(self._root)}", log_level=0)

    def _arranged(self, value: Any, schema: Any) -> Any:
        """Orders keys, and undoes what tables do to values: 2.0 for 2, and null for a missing field."""
        if not isinstance(value, dict | list | float):
            return value
        parts = self._parts(value, schema)
        if isinstance(value, float):
            whole = value.is_integer() and any("integer" in part.get("type", ()) for part in parts)
            return int(value) if whole else value
        if isinstance(value, list):
            first: list[Any] = next((part["prefixItems"] for part in parts if "prefixItems" in part), [])
            rest = next((part["items"] for part in parts if "items" in part), True)
            return [self._arranged(item, first[at] if first[at:] else rest) for at, item in enumerate(value)]
        properties = {key: inner for part in parts for key, inner in part.get("properties", {}).items()}
        required = [key for part in parts for key in part.get("required", ())]
        others = next(
            (part["additionalProperties"] for part in parts if "additionalProperties" in part), True
        )
        inner = {key: properties.get(key, others) for key in (*properties, *required, *value) if key in value}
        return {
            key: self._arranged(value[key], inner[key])
            for key in inner
            if value[key] is not None or key in required or self._fits(None, inner[key])
        }

    def _parts(self, value: Any, schema: Any) -> list[dict[str, Any]]:
        """The schema, and those that it refers to or combines. Of alternatives, the first that fits."""
        parts: list[dict[str, Any]] = []
        pending = [schema]
        for part in pending:
            if not isinstance(part, dict) or any(part is seen for seen in parts):
                continue
            parts.append(part)
            pending += [self._referred(part.get("$ref")), *part.get("allOf", ())]
            options = [*part.get("anyOf", ()), *part.get("oneOf", ())]
            pending += [option for option in options if self._fits(value, option)][:1]
        return parts

    def _referred(self, reference: Any) -> Any:
        with IMPORT_LOCK:
            from referencing import Registry
            from referencing.exceptions import Unresolvable
            from referencing.jsonschema import DRAFT202012

        with suppress(Unresolvable):
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self._root))
            return resolver.lookup(reference).contents if isinstance(reference, str) else None
        return None

    def _fits(self, value: Any, schema: Any) -> bool:
        return bool(self._validator.evolve(schema=_in_decimals(schema)).is_valid(_in_decimals(value)))


class _Decimal(Decimal):
    __repr__ = Decimal.__str__


def _in_decimals(value: Any) -> Any:
    """In binary, 19.99 is no multiple of 0.01. Raises `ValueError` for a number that overflowed."""

    def number(written: str) -> Decimal | int:
        return int(exact) if (exact := _Decimal(written)) == exact.to_integral_value() else exact

    return json.loads(json.dumps(value, allow_nan=False), parse_float=number)


@lru_cache(maxsize=256)
def compiled_schema(text: str) -> Schema:
    """A checked schema from its JSON, which is how it travels to other processes. Raises `BadSchema`."""
    check_schema(schema := json.loads(text))
    return Schema(schema)


def _validator_type(schema: dict[str, Any]) -> Any:
    with IMPORT_LOCK:
        from jsonschema import Draft202012Validator, validators

    named = {"$schema": str(schema.get("$schema"))}
    return validators.validator_for(named, default=Draft202012Validator)


@cache
def _byte_tokenizer() -> Any:
    with IMPORT_LOCK:
        from llguidance import LLTokenizer

    return LLTokenizer("byte")
