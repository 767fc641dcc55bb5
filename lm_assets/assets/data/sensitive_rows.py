"""What the training set says of the rows that hold credentials or personal data. It never gives a value."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, TypedDict

from lm_assets.data.redaction.detector import PLACEHOLDER
from lm_assets.data.redaction.personal_data import PLACEHOLDERS
from lm_assets.progress import Log

_ROWS_NAMED = 5

Rows = Iterable[dict[str, Any]]
"""Each has a `source`, a `row` and the `kinds` of what was found in it."""


class SensitiveRowMetrics(TypedDict):
    rows_redacted: int
    rows_with_personal_data: int
    """Those that `data.redact` did not mask."""
    personal_data: dict[str, int]
    """Those rows, by kind."""


class _Tally:
    def __init__(self) -> None:
        self.rows, self.kinds, self._first = 0, Counter[str](), list[str]()

    def add(self, row: dict[str, Any], kinds: Iterable[str]) -> None:
        if kinds := sorted(kinds):
            self.rows += 1
            self.kinds.update(kinds)
            self._first += [f"{row['source']} row {row['row']}"][: _ROWS_NAMED - len(self._first)]

    @property
    def named(self) -> str:
        more = self.rows - len(self._first)
        return ", ".join(self._first) + (f" and {more:,} more" if more else "")

    @property
    def by_kind(self) -> str:
        return ", ".join(f"{kind} in {count:,}" for kind, count in self.kinds.most_common())


def count_sensitive_rows(redacted: Rows, personal: Rows, log: Log) -> SensitiveRowMetrics:
    credentials, masked, kept, changed = _Tally(), _Tally(), _Tally(), 0
    for row in redacted:
        credentials.add(row, row["kinds"] - PLACEHOLDERS.keys())
        masked.add(row, row["kinds"] & PLACEHOLDERS.keys())
        changed += 1
    for row in personal:
        kept.add(row, row["kinds"])
    if credentials.rows:
        log(
            f"{credentials.rows:,} rows hold a credential, which is replaced by {PLACEHOLDER}: "
            f"{credentials.named}. `data.credentials: keep` would train on them."
        )
    if masked.rows:
        log(f"{masked.rows:,} rows have personal data masked ({masked.by_kind}): {masked.named}.")
    if kept.rows:
        kinds = ", ".join(kind for kind in PLACEHOLDERS if kind in kept.kinds or kind in masked.kinds)
        log(
            f"{kept.rows:,} rows hold personal data ({kept.by_kind}): {kept.named}. "
            f"`data.redact: [{kinds}]` would mask it."
        )
    return {"rows_redacted": changed, "rows_with_personal_data": kept.rows, "personal_data": dict(kept.kinds)}
