"""The eight commonsense sets, with the fields that they have on the Hub, as lettered questions."""

from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from lm_assets.data.limits import BadRow

Fields = dict[str, Any]


def _lettered(question: str, options: list[str], answer: Any, labels: Any) -> Fields:
    names = [str(label).lower() for label in labels][: len(options)]
    if str(answer).strip().lower() not in names:
        raise BadRow(
            f"its answer is {answer!r}, not one of {', '.join(names)}", "an unlabelled test set has none"
        )
    lines = [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    gold = names.index(str(answer).strip().lower())
    # Training takes the first two, and scoring by likelihood the others.
    lettered = {"prompt": "\n".join([question, "", *lines]), "completion": lines[gold]}
    return lettered | {"question": question, "choices": options, "gold": gold}


def boolq(row: Fields) -> Fields:
    return _lettered(f"{row['passage']}\n\n{row['question']}?", ["Yes", "No"], row["answer"], [True, False])


def piqa(row: Fields) -> Fields:
    return _lettered(row["goal"], [row["sol1"], row["sol2"]], row["label"], "01")


def siqa(row: Fields) -> Fields:
    options = [row[f"answer{letter}"] for letter in "ABC"]
    return _lettered(f"{row['context']}\n\n{row['question']}", options, row["label"], "123")


def hellaswag(row: Fields) -> Fields:
    question = f"{row['activity_label']}: {row['ctx']}\n\nWhich ending fits best?"
    return _lettered(question, row["endings"], row["label"], "0123")


def winogrande(row: Fields) -> Fields:
    question = f"{row['sentence']}\n\nWhat fills the blank?"
    return _lettered(question, [row["option1"], row["option2"]], row["answer"], "12")


def arc(row: Fields) -> Fields:
    return _lettered(row["question"], row["choices"]["text"], row["answerKey"], row["choices"]["label"])


def openbookqa(row: Fields) -> Fields:
    return arc(row | {"question": row["question_stem"]})


FORMATS: dict[str, Callable[[Any], Any]] = {
    "boolq": boolq,
    "piqa": piqa,
    "siqa": siqa,
    "hellaswag": hellaswag,
    "winogrande": winogrande,
    "arc_easy": arc,
    "arc_challenge": arc,
    "openbookqa": openbookqa,
}
