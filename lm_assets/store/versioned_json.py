"""The store's JSON files, each with the version of its format."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.store.atomic import read_json, write_json

FORMAT_VERSION = 1


def stamped(value: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **value}


def write_document(path: Path, value: dict[str, Any]) -> None:
    write_json(path, stamped(value))


def read_document(path: Path) -> Any:
    return readable(read_json(path), str(path))


def readable(value: Any, place: str) -> Any:
    """None where it is missing or damaged."""
    if not isinstance(value, dict):
        return None
    if isinstance(version := value.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{place} was written by a newer lm_assets; upgrade to read it.")
    return value


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
