"""What a card shows of one row: its question, its reference and each model's answer. `card.js` draws it."""

import json
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import numpy as np

from lm_assets.data.records.record import IMAGE_MARK
from lm_assets.data.tokenizing.marking import marked
from lm_assets.evaluation.review import reply_text
from lm_assets.evaluation.scores import Row, reply_of
from lm_assets.inference.reply_form import Parts

LONGEST_TEXT = 20_000

Decode = Callable[[list[int]], str | None]


class Passage(TypedDict):
    title: str
    text: str
    folded: NotRequired[bool]
    """It is shown on request."""


class Answer(TypedDict, total=False):
    text: str
    trajectory: list[Passage]
    """With `metric: environment`, the turns that led to the text."""
    ending: str
    passages: list[Passage]
    """What goes with the text, such as reasoning or a judge's reply."""
    score: float | None
    right: bool | None
    confidence: float
    cut_off: bool
    label: str
    """With `metric: labels`, the label that it gives."""
    missed: list[str]
    """The named scores that it fails, such as `valid` or a JSON field's."""
    figures: list[tuple[str, float]]


class Card(TypedDict):
    source: str
    row: int
    question: list[Passage]
    references: list[Passage]
    answers: list[Answer | None]
    """One for each column of the cards that it is among. A model that was not asked has None."""
    images: NotRequired[list[str]]
    """The SHA-256 of each of the question's images."""
    label: NotRequired[str]
    figures: NotRequired[list[tuple[str, float | str]]]


def passage(title: str, text: str, folded: bool = False) -> Passage:
    return Passage(title=title, text=clipped(text.replace(IMAGE_MARK, "<image>")), folded=folded)


def clipped(text: str) -> str:
    if (over := len(text) - LONGEST_TEXT) <= 0:
        return text
    return f"{text[: LONGEST_TEXT // 2]}\n[{over:,} characters are left out]\n{text[-LONGEST_TEXT // 2 :]}"


def turns(messages: list[dict[str, Any]]) -> list[Passage]:
    def text(turn: dict[str, Any]) -> str:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or ())
        return "\n".join(filter(None, [turn["content"], *calls]))

    return [passage(turn["role"], text(turn), turn["role"] == "system") for turn in messages]


def question_card(row: Row, decode: Decode) -> Card:
    """An evaluation's row, as yet without answers."""
    if "prompt" not in row:
        question, references = _decoded(row, decode)
    elif "choices" in row:
        question = [passage("question", row["prompt"]), passage("choices", "\n".join(row["choices"]))]
        references = [passage("reference", row["choices"][row["reference"]])]
    else:
        question = turns(row["messages"]) if "messages" in row else [passage("prompt", row["prompt"])]
        references = [] if row["reference"] is None else [passage("reference", str(row["reference"]))]
        if "ending" in row["trained"]:  # An environment's rows may differ only in their fields.
            fields = json.dumps(row["fields"], ensure_ascii=False)
            question = [part for part in question if part["text"]] + [passage("row", fields, True)]
    card = Card(source=row["source"], row=row["row"], question=question, references=references, answers=[])
    return with_images(card, row)


def with_images(card: Card, row: dict[str, Any]) -> Card:
    if row.get("images"):
        card["images"] = row["images"]
    return card


def _decoded(row: Row, decode: Decode) -> tuple[list[Passage], list[Passage]]:
    """A loss or a preference was asked in tokens. A sequence's last targets are its reference."""
    segments, question, references = row.get("asks", {}).get("segments", []), "", []
    for side, (ids, mask) in zip(row.get("sides") or ["scored text"] * len(segments), segments, strict=True):
        stretches = marked(np.array(ids), np.array(mask), lambda part: decode(part) or "")
        last = max((at for at, (_, scored) in enumerate(stretches) if scored), default=0)
        before, text = ("".join(text for text, _ in part) for part in (stretches[:last], stretches[last:]))
        question = before or question
        references.append(passage(side, text.strip()))
    return [passage("prompt", question.strip())] if question else [], references


def _trajectory(row: Row, prediction: Row) -> list[Passage]:
    """What the environment added to the prompt, and each turn before the last reply."""
    asked, *played = prediction["messages"][len(row["messages"]) - 1 :]
    observation = asked["content"].removeprefix(row["messages"][-1]["content"])
    passages = [passage("environment", observation)] if observation else []
    for turn in played[:-1] if played[-1]["role"] == "assistant" else played:
        if turn["role"] == "tool":
            passages.append(passage(f"result of {turn.get('name', 'the call')}", turn["content"]))
            continue
        reply = Parts.of(turn)
        passages += [passage("reasoning", reply.reasoning, True)] if reply.reasoning else []
        passages.append(passage("call" if reply.calls else "reply", reply_text(reply)))
    return passages


def answer(row: Row, side: str, out_of_one: bool) -> Answer:
    """`out_of_one` says that only a score of 1 is right."""
    prediction, shown = row[side], Answer()
    if "summed_loss" in prediction:
        return Answer(score=prediction["summed_loss"] / row["targets"])
    if "margin" in prediction:
        figures = [
            (f"log-likelihood, {name}", value) for name, value in prediction["log_likelihoods"].items()
        ]
        right = prediction["margin"] > 0 if prediction["margin"] else None
        return Answer(score=prediction["margin"], right=right, figures=figures)
    if "choices" in row:
        shown["text"] = clipped(row["choices"][np.argmax(prediction["log_likelihoods"])])
    else:
        reply = reply_of(prediction)
        shown["text"] = clipped(reply_text(reply))
        passages = [passage("reasoning", reply.reasoning, True)] if reply.reasoning else []
        verdicts = row.get("verdicts", ()) if side == "trained" else ()
        if passages := passages + [passage("judge", verdict["reply"], True) for verdict in verdicts]:
            shown["passages"] = passages
        if "ending" in prediction:
            shown["trajectory"], shown["ending"] = _trajectory(row, prediction), prediction["ending"]
        if reply.cut_off:
            shown["cut_off"] = True
    if "score" not in prediction:
        shown["right"] = bool(prediction["right"])
    elif (score := prediction["score"]) is not None:
        shown["score"] = float(score)
        shown["right"] = score == 1 if out_of_one and row.get("outcome") != "tie" else None
    if "confidence" in prediction:
        shown["confidence"] = round(prediction["confidence"], 4)
    scores = prediction.get("scores", {})
    if missed := [name for name, score in scores.items() if score is False]:
        shown["missed"] = missed
    if figures := [(name, score) for name, score in list(scores.items())[1:] if not isinstance(score, bool)]:
        shown["figures"] = figures
    return shown
