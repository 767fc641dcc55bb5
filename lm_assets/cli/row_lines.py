"""Prints the training rows that `suspects` and `why` list."""

from json import dumps
from typing import Any

from lm_assets.evaluation.review_text import plain


def print_rows(lines: list[dict[str, Any]], json: bool) -> None:
    if json:
        print("\n".join(map(dumps, lines)))
    else:
        unpaired = {"other_score": None, "other_answer": None}
        shown = [line | unpaired | {"row": f"{line['row']} ({line['id']})"} for line in lines]
        print(plain(shown, "score", "other"), flush=True)
