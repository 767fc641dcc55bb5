"""Reads a multiple-choice question from a row."""

from string import ascii_lowercase
from typing import Any, NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.records.fields import ABSENT, field_name, field_of
from lm_assets.data.records.record import as_structure, as_text
from lm_assets.recipe.schema import Columns, Evaluation

_QUESTIONS = ("question", "query", "prompt", "goal", "ctx", "question_stem")
_CHOICES = ("choices", "options", "endings")
_ANSWERS = ("gold", "answer", "label", "answerkey", "answer_key", "target", "correct", "correct_answer")


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int


def multiple_choice(row: Any, entry: Evaluation) -> Question:
    if not isinstance(row, dict):
        raise BadRow("is a bare value, not a question with choices", "remove it")
    columns = (entry.source.columns if entry.source else None) or Columns()
    text = as_text(_first(row, columns.prompt, _QUESTIONS), "question")
    listed = _first(row, entry.choices, _CHOICES, required=bool(entry.choices))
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
    answer = _first(row, columns.completion, _ANSWERS)
    return Question(text, choices, _position(answer, choices, [str(label).lower() for label in labels]))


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


def _position(answer: Any, choices: list[str], labels: list[str]) -> int:
    written = as_text(answer, "answer").strip().lower()
    if written in labels[: len(choices)]:
        return labels.index(written)
    texts, readings = [choice.strip().lower() for choice in choices], set()
    number = written.removesuffix(".0")  # As pandas writes a column that has a gap.
    if number.isdecimal() and len(number) < 9 and int(number) < len(choices):
        readings.add(int(number))
    if written in texts and not (readings and isinstance(answer, int)):
        readings.add(texts.index(written))
    if (letter := written.strip("().")) in list(ascii_lowercase[: len(choices)]):
        readings.add(ascii_lowercase.index(letter))
    if len(readings) > 1:
        raise BadRow(
            f"its answer {answer!r} is the text of one choice and the place of another", "use a letter"
        )
    if not readings:
        raise BadRow(
            f"its answer {answer!r} is none of the {len(choices)} choices",
            "give its letter, its text, or its number counted from 0",
        )
    return readings.pop()
