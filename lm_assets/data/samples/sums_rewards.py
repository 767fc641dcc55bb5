"""Rewards for the sums. Each is given the prompt's messages, one sampled answer, and the row's fields."""

import re


def right(messages: list[dict], answer: str, row: dict) -> float:
    """Whether the answer ends on the total."""
    found = re.search(r"(?:=|is|equals|^)\s*(\d+)\.?$", answer.strip())
    return float(found is not None and int(found[1]) == row["total"])


def short(messages: list[dict], answer: str, row: dict) -> float:
    return -len(answer) / 100
