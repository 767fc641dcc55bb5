"""A judge's verdicts on one entry of `evaluation`. They are stored, but are not an asset."""

import json
from typing import Any, TypedDict

from lm_assets.assets.base.answering_model import AnsweringModel
from lm_assets.assets.evaluation.stored_evaluation import json_lines
from lm_assets.data.records.record import IMAGE_MARK, Message, images_of
from lm_assets.engine.node import Content, Kind, Node, Nodes, ResultOf, Work
from lm_assets.errors import UserError
from lm_assets.evaluation.judging import Ballot, ballots, outcome
from lm_assets.evaluation.review import reply_text
from lm_assets.evaluation.scores import SIDES, reply_of
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Evaluation
from lm_assets.recipe.schema.named_model import model_label
from lm_assets.worker.job import PREDICTIONS, QUESTIONS

VERDICTS = "verdicts.jsonl"


class VerdictMetrics(TypedDict):
    requests: int


class Verdicts(Kind[VerdictMetrics]):
    name = "verdicts"


def node(graph: Nodes, entry: Evaluation, parts: dict[str, Node]) -> Node:
    """`parts` has the questions, and each side's predictions."""
    assert entry.judge
    judge = AnsweringModel(graph, "evaluation.judge", entry.judge, "processor" in parts["questions"].inputs)

    def ask(result: ResultOf) -> tuple[list[list[Ballot]], list[ChatRequest]]:
        asked = json_lines(result(parts["questions"]).path / QUESTIONS)
        answers = {side: json_lines(result(parts[side]).path / PREDICTIONS) for side in SIDES}
        rows = [
            ballots(
                question, {side: reply_text(reply_of(answers[side][at])) for side in SIDES}, entry.criteria
            )
            for at, question in enumerate(asked)
        ]
        return rows, [
            ChatRequest([_message(ballot, question)], max_new_tokens=entry.judge_max_tokens)
            for question, row in zip(asked, rows, strict=True)
            for ballot in row
        ]

    def count() -> int | None:
        stored = {part: result for part in parts.values() if (result := part.stored())}
        return judge.missing(ask(stored.__getitem__)[1]) if len(stored) == len(parts) else None

    def build(work: Work) -> VerdictMetrics:
        rows, requests = ask(work.result)
        replies = iter(judge.answer(requests, work, parts["questions"]))
        verdicts = [[_read(ballot, next(replies)) for ballot in row] for row in rows]
        if requests and not any(outcome(row) for row in verdicts if row):
            reply = next(given["reply"] for row in verdicts for given in row if not given["verdict"])
            raise UserError(
                f"evaluation: `{entry.label}` has no win rate, since {model_label(judge.model)} gave no "
                f"readable pair of verdicts on {len(requests) // 2:,} rows. One reply was {reply[-200:]!r}. "
                "Use a judge that follows instructions, or raise `judge_max_tokens` if it was cut off."
            )
        (work.folder / VERDICTS).write_text("".join(json.dumps(row) + "\n" for row in verdicts))
        return {"requests": len(requests)}

    settings = settings_of("evaluation", entry, ("criteria", "judge_max_tokens"))
    inputs = parts | {"questions": Content(parts["questions"]), "judge": judge.input}
    return Verdicts().hidden_node(graph, build, inputs, settings, gpu=bool(judge.weights), requests=count)


def _message(ballot: Ballot, question: dict[str, Any]) -> Message:
    """The question's images come first, in order."""
    if not (images := images_of(question["messages"])):
        return {"role": "user", "content": ballot.prompt}
    content = IMAGE_MARK * len(images) + ballot.prompt.replace(IMAGE_MARK, "\ufffd")
    return {"role": "user", "content": content, "images": images}


def _read(ballot: Ballot, reply: ChatReply) -> dict[str, Any]:
    return {"first": ballot.order[0], "verdict": ballot.verdict(reply.text), "reply": reply.text_or_fault}
