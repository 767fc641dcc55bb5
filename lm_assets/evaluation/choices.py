"""Reads a multiple-choice question from a row."""

import re
from collections import defaultdict
from decimal import Decimal
from string import ascii_lowercase
from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.records.fields import ABSENT, field_name, field_of
from lm_assets.data.records.record import as_structure, as_text
from lm_assets.recipe.schema import Columns

_QUESTIONS = ("question", "query", "prompt", "goal", "ctx", "question_stem")
_CHOICES = ("choices", "options", "endings")
_ANSWERS = ("gold", "answer", "label", "answerkey", "answer_key", "target", "correct", "correct_answer")
_READINGS = {"number": ("text", "place"), "letter": ("letter", "text"), "other": ("text",)}
"""How each form of answer may be meant. A file has one reading for all of its answers of one form."""
_DESCRIBED = {"text": "a choice's text", "place": "a place counted from 0", "letter": "a choice's letter"}


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: str
    """As the row writes it."""
    labels: list[str]
    """What the row itself calls its choices, if anything."""


class UnclearAnswer(BadRow):
    def __init__(self, row: int, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.row = row


def multiple_choice(row: Any, columns: Columns | None, choices_field: str | None) -> Question:
    if not isinstance(row, dict):
        raise BadRow("is a bare value, not a question with choices", "remove it")
    columns = columns or Columns()
    text = as_text(_first(row, columns.prompt, _QUESTIONS), "question")
    listed = _first(row, choices_field, _CHOICES, required=bool(choices_field))
    choices, labels = _lettered_columns(row) if listed is None else as_structure(listed, "choices"), []
    if isinstance(choices, dict) and "text" in choices:  # ARC's form.
        labels, choices = choices.get("label", []), choices["text"]
    elif isinstance(choices, dict):
        labels, choices = list(choices), list(choices.values())
    if not isinstance(choices, list) or len(choices) < 2:
        raise BadRow(
            "has fewer than two choices", "list them in `choices`, or in the columns A, B, C and so on"
        )
    choices = [as_text(choice, "choices") for choice in choices]
    if not (text.strip() and all(choice.strip() for choice in choices)):
        raise BadRow("has an empty question or choice", "fill it in or remove the row")
    answer = as_text(_first(row, columns.completion, _ANSWERS), "answer").strip()
    return Question(text, choices, answer, [str(label).lower() for label in labels][: len(choices)])


def _first(row: dict[str, Any], named: str | None, usual: tuple[str, ...], required: bool = True) -> Any:
    for name in [named] if named else usual:
        if (value := field_of(row, name)) is not ABSENT:
            return value
    if required:
        raise BadRow(f"has no field `{named or usual[usual is _ANSWERS]}`", "name its fields in the recipe")
    return None


def _lettered_columns(row: dict[str, Any]) -> list[Any]:
    fields = {field_name(key).removeprefix("option_").removeprefix("choice_"): v for key, v in row.items()}
    choices = [fields.get(letter) for letter in ascii_lowercase]
    while choices and choices[-1] in (None, ""):
        choices.pop()
    return choices


def right_choices(questions: dict[int, Question], numbers_are_places: bool = False) -> dict[int, int]:
    """The place of each row's right choice, by the one reading of the answers that fits the whole file."""
    places, by_form = {}, defaultdict[str, dict[int, Question]](dict)
    for row, question in questions.items():
        if (answer := question.answer.lower()) in question.labels:
            places[row] = question.labels.index(answer)
        else:
            is_letter = re.fullmatch(r"\(?[a-z][).]*", answer)
            form = "number" if _number(answer) is not None else "letter" if is_letter else "other"
            by_form[form][row] = question
    for form, rows in by_form.items():
        places |= _read_alike(
            rows, ("place",) if form == "number" and numbers_are_places else _READINGS[form]
        )
    return places


def _read_alike(rows: dict[int, Question], readings: tuple[str, ...]) -> dict[int, int]:
    read = {
        reading: {row: at for row, question in rows.items() if (at := _place(question, reading)) is not None}
        for reading in readings
    }
    best = max(read, key=lambda reading: len(read[reading]))
    for row, question in rows.items():
        said = f"its answer {question.answer!r}"
        if not any(row in places for places in read.values()):
            cause = f"{said} is none of the {len(question.choices)} choices"
            raise UnclearAnswer(row, cause, "give its letter, its text, or its number counted from 0")
        if row not in read[best]:
            cause = f"{said} is not {_DESCRIBED[best]}, as those of other rows are"
            raise UnclearAnswer(row, cause, "write all answers in one way, such as a letter")
        if len({places[row] for places in read.values() if len(places) == len(rows)}) > 1:
            cause = (
                f"{said} is the text of one choice and the place of another, and no row shows which is meant"
            )
            raise UnclearAnswer(
                row, cause, "use a letter, or give the choices labels that none of them spells"
            )
    return read[best]


def _place(question: Question, reading: str) -> int | None:
    answer, number, count = question.answer, _number(question.answer), len(question.choices)
    if reading == "place":
        return next((at for at in range(count) if at == number), None)
    if reading == "letter":
        return at if (at := ascii_lowercase[:count].find(answer.lower().strip("()."))) >= 0 else None
    texts = [choice.strip() for choice in question.choices]
    for key in (str, str.lower, _number):  # The closest match first: `Co` is not `CO`.
        if key(answer) is not None and key(answer) in (keys := list(map(key, texts))):
            return keys.index(key(answer))
    return None


def _number(text: str) -> Decimal | None:
    """pandas writes 1 as 1.0 in a column that has a gap."""
    return (
        Decimal(text)
        if re.fullmatch(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?", text)
        else None
    )
