"""Counts a file's bad rows, keeps them with their reasons, and stops the build if there are too many."""

import json
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError

REJECTED = "rejected.jsonl"
_SHOWN = 5


def rejection(row: int, line: int, reason: object, content: object) -> dict[str, Any]:
    return {
        "row": row,
        "line": line,
        "reason": _printable(reason, 1000),
        "content": _printable(content, 2000),
    }


def _printable(value: object, most: int) -> str:
    return str(value)[:most].encode(errors="backslashreplace").decode()


class Rejections:
    def __init__(self, folder: Path, name: str, allowed: float) -> None:
        self.path, self.name, self.allowed = folder / REJECTED, name, allowed
        self.count = 0
        self.first: list[dict[str, Any]] = []
        self.path.touch()

    def add(self, rejected: list[dict[str, Any]]) -> None:
        if not rejected:
            return
        self.count += len(rejected)
        self.first += rejected[: _SHOWN - len(self.first)]
        if not self.allowed:
            self._stop("To leave bad rows out, set a share such as `data.allow_bad_rows: 0.01`.")
        with self.path.open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in rejected)

    def check(self, rows: int, earlier: int = 0) -> None:
        """`earlier` counts the file's rows that a stage before this one rejected."""
        bad = self.count + earlier
        if self.count and (bad > self.allowed * rows + 1e-9 or bad == rows):
            self._stop(f"{bad:,} of {rows:,} rows are bad; `data.allow_bad_rows` is {self.allowed:g}.")

    def _stop(self, advice: str) -> None:
        by_reason: dict[str, list[str]] = {}
        for entry in self.first:
            line = f" (line {entry['line']})" if entry["line"] not in (0, entry["row"]) else ""
            by_reason.setdefault(entry["reason"], []).append(f"row {entry['row']}{line}")
        lines = [f"{self.name}, {', '.join(rows)}: {reason}." for reason, rows in by_reason.items()]
        raise UserError("\n".join([*lines, advice]))
