"""Counts a file's bad rows, keeps them with their reasons, and stops the build if there are too many."""

import json
import math
from pathlib import Path
from typing import Any

from lm_assets.data.redaction.credentials import Credentials
from lm_assets.data.redaction.personal_data import PersonalData
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.errors import UserError

REJECTED = "rejected.jsonl"
_SHOWN = 5
_LONGEST_CREDENTIAL = 20_000
_REDACTOR = Redactor((Credentials(), PersonalData()))
"""Excerpts reach logs, so nothing in them is kept, whatever the recipe trains on."""
# After a bad row that is not allowed, this many more chunks are counted, to find a share that would do.
_CHUNKS_COUNTED = 12


def rejection(row: int, line: int, reason: object, content: object) -> dict[str, Any]:
    return {
        "row": row,
        "line": line,
        "reason": _printable(reason, 1000),
        "content": _printable(content, 2000),
    }


def _printable(value: object, length: int) -> str:
    """It is redacted before it is cut, since half of a credential would not be recognised."""
    return (
        _REDACTOR.text(str(value)[: length + _LONGEST_CREDENTIAL])[:length]
        .encode(errors="backslashreplace")
        .decode()
    )


class Rejections:
    def __init__(self, folder: Path, name: str, allowed: float) -> None:
        self.path, self.name, self.allowed = folder / REJECTED, name, allowed
        self.count = self._chunks = 0
        self.first: list[dict[str, Any]] = []
        self.path.touch()

    def add(self, rejected: list[dict[str, Any]]) -> None:
        """Records one chunk's bad rows. Call it for every chunk, since chunks are counted."""
        self.count += len(rejected)
        self.first += rejected[: _SHOWN - len(self.first)]
        self._chunks += bool(self.count and not self.allowed)
        if self._chunks > _CHUNKS_COUNTED:
            _stop(
                self.name,
                self.first,
                f"The file was not read to its end, and has at least {self.count:,} bad rows. "
                "`data.allow_bad_rows` sets the share that may be left out.",
            )
        self.keep(rejected)

    def keep(self, entries: list[dict[str, Any]]) -> None:
        """Lists rows as left out, without counting them as bad."""
        if entries:
            with self.path.open("a") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def check(self, rows: int, earlier: int = 0) -> None:
        """Raises if too many of `rows` are bad. `earlier` counts those that an earlier stage rejected."""
        if self.count:
            check_share(self.name, self.first, self.count + earlier, rows, self.allowed)


def check_share(name: str, first: list[dict[str, Any]], bad: int, rows: int, allowed: float) -> None:
    """Raises if a file has more than the allowed share of bad rows. The error shows those in `first`."""
    if bad == rows:
        _stop(name, first, "No row of it can be used.")
    if bad > allowed * rows + 1e-9:
        unit = 10 ** math.floor(math.log10(bad / rows))
        enough = f"{math.ceil(bad / rows / unit - 1e-9) * unit:.10f}".rstrip("0").rstrip(".")
        advice = f"{bad:,} of {rows:,} rows are bad. To leave them out, set `data.allow_bad_rows: {enough}`."
        _stop(name, first, advice)


def _stop(name: str, first: list[dict[str, Any]], advice: str) -> None:
    by_reason: dict[str, list[str]] = {}
    for entry in first:
        line = f" (line {entry['line']})" if entry["line"] not in (0, entry["row"]) else ""
        by_reason.setdefault(entry["reason"], []).append(f"row {entry['row']}{line}")
    lines = [f"{name}, {', '.join(rows)}: {reason}." for reason, rows in by_reason.items()]
    raise UserError("\n".join([*lines, advice]))
