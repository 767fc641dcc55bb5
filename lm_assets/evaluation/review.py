"""Picks the answers that are worth reading: the worst, and those that differ most from another model's."""

import heapq
import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lm_assets.evaluation.answer_rules import RULES, calls_text
from lm_assets.evaluation.intervals import Score, paired_change
from lm_assets.evaluation.scores import Row, reply_of, score_prediction
from lm_assets.inference.reply_form import Parts


@dataclass(frozen=True)
class Scored:
    """One entry of an evaluation."""

    rows: list[Row]
    """Rows of a loss or a preference have no text, so they carry their tokens in `asks`."""
    scoring: list[Any]
    """Its metric, and then whatever else decides a score, such as a function's source or a judge."""

    @property
    def rule(self) -> str | None:
        return self.scoring[0] if len(self.scoring) == 1 and self.scoring[0] in RULES else None


class Pair(NamedTuple):
    row: Row
    other: Row | None
    """The other model's prediction, unless it has none that can be compared."""


def review(
    ours: Scored, theirs: Scored | None, limit: int, decode: Callable[[list[int]], str | None]
) -> dict[str, Any]:
    """Without `theirs`, the other model is the base. A row that a judge gave no verdict on is left out."""
    sign = -1 if ours.scoring == ["loss"] else 1
    pairs = _matched(ours, theirs) if theirs else [Pair(row, row["base"]) for row in ours.rows]
    ranked, gains = [], []
    for pair in pairs:
        if (score := _value(pair.row, pair.row["trained"])) is None:
            continue
        if score < 1 or not (ours.rule or ours.scoring == ["multiple_choice"] or "verdicts" in pair.row):
            ranked.append((sign * score, pair))
        if (other := _value(pair.row, pair.other)) is not None:
            gains.append((sign * (score - other), pair))
    worse = [(gain, pair) for gain, pair in gains if gain < 0]
    better = [(-gain, pair) for gain, pair in gains if gain > 0]
    counts = {"better": len(better), "worse": len(worse), "same": len(gains) - len(better) - len(worse)}
    return {"counts": counts | {"not_compared": len(pairs) - len(gains)}} | {
        name: [_described(pair, decode) for _, pair in heapq.nsmallest(limit, ranking, key=itemgetter(0))]
        for name, ranking in (("worst", ranked), ("worse", worse), ("better", better))
    }


def paired_difference(ours: Scored, theirs: Scored) -> Score | None:
    """Our first score less theirs, over the `examples` that both were asked, with its 95% interval."""

    def value(row: Row, prediction: Row | None) -> float | None:
        return prediction["right"] if prediction and "margin" in prediction else _value(row, prediction)

    gains, sizes = [], []
    for row, other in _matched(ours, theirs):
        if (new := value(row, row["trained"])) is not None and (old := value(row, other)) is not None:
            sizes.append(row["targets"] if ours.scoring == ["loss"] else 1)
            gains.append((new - old) * sizes[-1])
    return paired_change(gains, sizes) | {"examples": len(gains)} if gains else None


def _value(row: Row, prediction: Row | None) -> float | None:
    if prediction is None:
        return None
    if "summed_loss" in prediction:
        return prediction["summed_loss"] / row["targets"]
    value = next(prediction[key] for key in ("score", "margin", "right") if key in prediction)
    return None if value is None else float(value)


def asked_by(*rows: Row) -> str | None:
    """The field that says what these rows ask, and depends least on the model."""
    return next((key for key in ("messages", "prompt", "asks") if all(key in row for row in rows)), None)


def _matched(ours: Scored, theirs: Scored) -> list[Pair]:
    """Pairs the rows of two evaluations by their questions, since editing a file moves its rows."""
    if not (field := asked_by(ours.rows[0], theirs.rows[0])):
        return [Pair(row, None) for row in ours.rows]

    def question(row: Row) -> str:
        return json.dumps([row[field], row.get("choices"), row.get("images")])

    def terms(row: Row) -> str:
        return json.dumps([question(row), row.get("reference"), row.get("fields")])

    alike = {terms(row): row["trained"] for row in theirs.rows if ours.scoring == theirs.scoring}
    written = {question(row): row["trained"] for row in theirs.rows if "text" in row["trained"]}
    pairs = []
    for row in ours.rows:
        other = alike.get(terms(row))
        if not other and ours.rule and (answer := written.get(question(row))):
            other = score_prediction(ours.rule, row, answer)  # By today's metric and reference.
        pairs.append(Pair(row, other))
    return pairs


def _described(pair: Pair, decode: Callable[[list[int]], str | None]) -> dict[str, Any]:
    row, other = pair
    summary = {"source": row["source"], "row": row["row"], "score": _value(row, row["trained"])}
    answers = {"answer": _answer(row, row["trained"]), "other_answer": other and _answer(row, other)}
    judge = {"verdicts": row["verdicts"]} if "verdicts" in row else {}
    return summary | {"other_score": _value(row, other)} | _texts(row, decode) | answers | judge


def _answer(row: Row, prediction: Row) -> str | None:
    if "choices" in row:
        return row["choices"][np.argmax(prediction["log_likelihoods"])]
    if "ending" in prediction:  # A rollout's calls and results say more than its last reply does.
        turns = prediction["messages"][len(row["messages"]) :]
        return "\n".join("→ " * (turn["role"] == "tool") + reply_text(Parts.of(turn)) for turn in turns)
    return reply_text(reply_of(prediction)) if "text" in prediction else None


def reply_text(reply: Parts) -> str:
    """What a reply says and calls, without its reasoning."""
    return "\n".join(filter(None, [reply.content, calls_text(reply.calls)]))


def _texts(row: Row, decode: Callable[[list[int]], str | None]) -> dict[str, str | None]:
    if "choices" in row:
        return {"question": row["prompt"], "reference": row["choices"][row["reference"]]}
    if "prompt" in row:
        question = conversation_text(row["messages"]) if "messages" in row else row["prompt"]
        return {"question": question, "reference": row["reference"]}
    texts: dict[str, str | None] = {"question": None, "reference": None}
    segments = row.get("asks", {}).get("segments", [])
    for side, (ids, mask) in zip(row.get("sides") or ["chosen"] * len(segments), segments, strict=True):
        starts = np.flatnonzero(np.diff([0, *mask]) > 0)
        start, name = int(starts[-1]) if len(starts) else 0, "rejected" if side == "rejected" else "reference"
        if start or not texts.get(name):  # Of a conversation its last reply, and of a text its first window.
            texts |= {"question": decode(ids[:start]) or None, name: decode(ids[start:])}
    return texts


def conversation_text(messages: list[dict[str, Any]]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(
        f"{turn['role']}: {turn['content'] or json.dumps(turn.get('tool_calls'))}" for turn in messages
    )
