"""Lets a recipe load that names a key of 5b652e7 which is now gone. The file itself is left as it is."""

import re
import sys
from functools import cache
from typing import Any

_GONE = {
    "data.order": "the order of the files now always follows their tokens",
    "train.older_gpus": "`precision: auto` is fp16 on a T4 or V100, and `precision: fp32` overrides that",
}
_DOCUMENTS = re.compile(r".*\b(sources?|validation|exclude)\.documents")
_GONE_CHOICES = ("alone", "with_text")


def current_keys(values: Any, file: str, at: str = "") -> Any:
    """A recipe's values, nested or by dotted key, without the keys that are gone. It warns of each."""
    if isinstance(values, list):
        return [current_keys(item, file, at) for item in values]
    if not isinstance(values, dict):
        return values
    kept = {}
    for written, value in values.items():
        key = f"{at}{str(written).strip().lower().replace('-', '_')}".removeprefix("sweep.")
        if key in _GONE:
            tell_once(file, f"{key} is gone, and has no effect: {_GONE[key]}")
        elif _DOCUMENTS.fullmatch(key) and str(value).strip().lower() in _GONE_CHOICES:
            tell_once(file, f"{key} is now `true` or `false`, so `{value}` has no effect")
        else:
            kept[written] = current_keys(value, file, f"{key}.")
    return kept


@cache
def tell_once(file: str, remark: str) -> None:
    print(f"{file}: {remark}. Remove the key.", file=sys.stderr)
