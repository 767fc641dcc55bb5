"""Lines up several models' answers to one entry of `evaluation`, by question."""

import json
from collections import Counter
from typing import TypedDict

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.data.output.spec import label_key
from lm_assets.evaluation.review import Scored, asked_by
from lm_assets.evaluation.scores import SIDES, Row
from lm_assets.reports.page.cards import Answer, Card, answer, question_card
from lm_assets.store.hashing import hash_value


class Column(TypedDict):
    name: str
    model: str | None
    """A base has none."""
    base: int
    """The place of the column that has its base's answers."""
    scoring: str
    """Equal for two columns whose scores can be compared."""


class AnswerSheet(TypedDict):
    columns: list[Column]
    cards: list[Card]


def answer_sheet(label: str, evaluations: dict[str, StoredEvaluation]) -> AnswerSheet:
    """Every row of every model gets a card. Bases whose answers are the same share a column."""
    scored = {name: evaluation.scored(label) for name, evaluation in evaluations.items()}
    asked = asked_by(*(entry.rows[0] for entry in scored.values()))
    cards: dict[tuple[str, int], Card] = {}
    columns: list[Column] = []
    answers: list[dict[tuple[str, int], Answer]] = []
    spellings: dict[str, str] = {}

    def spelt(text: str | None) -> str:
        return spellings.setdefault(label_key(text or ""), text or "")

    for name, entry in scored.items():
        rows, out_of_one = _by_question(entry.rows, asked, name), _out_of_one(entry)
        base, trained = ({key: answer(row, side, out_of_one) for key, row in rows.items()} for side in SIDES)
        cards |= {key: question_card(rows[key], evaluations[name].decode) for key in rows if key not in cards}
        if entry.rule == "labels":
            for key, row in rows.items():
                cards[key]["label"] = spelt(row["reference"])
            for key, row in rows.items():
                base[key]["label"], trained[key]["label"] = (spelt(row[side]["answer"]) for side in SIDES)
        scoring, bases = hash_value(entry.scoring), (column["base"] for column in columns)
        same = (at for at in bases if answers[at] == base and columns[at]["scoring"] == scoring)
        if (place := next(same, len(columns))) == len(columns):
            columns.append(Column(name=f"base of {name}", model=None, base=place, scoring=scoring))
            answers.append(base)
        columns.append(Column(name=name, model=name, base=place, scoring=scoring))
        answers.append(trained)
    if len(columns) == len(scored) + 1:
        columns[0]["name"] = "base"
    for key, card in cards.items():
        card["answers"] = [column.get(key) for column in answers]
    return AnswerSheet(columns=columns, cards=list(cards.values()))


def _by_question(rows: list[Row], asked: str | None, model: str) -> dict[tuple[str, int], Row]:
    """Editing a file moves its rows, so they go by what they ask and expect. Repeats are numbered."""
    keyed, repeats = {}, Counter[str]()
    for row in rows:
        question = row[asked] if asked else [model, row["source"], row["row"]]
        repeats[
            terms := json.dumps([question, *map(row.get, ("choices", "reference", "fields", "images"))])
        ] += 1
        keyed[terms, repeats[terms]] = row
    return keyed


def _out_of_one(entry: Scored) -> bool:
    """True of the built-in rules, of a judge, and of a user's function that gives only 0 or 1."""
    scores = {row[side].get("score") for row in entry.rows for side in SIDES}
    return bool(entry.rule) or "verdicts" in entry.rows[0] or scores <= {0, 1}
