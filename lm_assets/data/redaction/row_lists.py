"""Files beside a corpus that name rows, each with the `kinds` of what was found in it, and never a value."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REDACTED = "redacted.jsonl"
"""The records in which something was replaced."""
PERSONAL = "personal_data.jsonl"
"""The rows that still hold personal data."""


def append_rows(path: Path, entries: list[dict[str, Any]]) -> None:
    if entries:
        with path.open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)


def listed_rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open() as lines:
            yield from map(json.loads, lines)
