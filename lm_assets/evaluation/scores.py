"""Scores the trained model's predictions beside the base's, and checks the scores against thresholds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lm_assets.data.dataset.index import Prompt
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.evaluation.intervals import Score, around, mean, perplexity, proportion, ratio
from lm_assets.evaluation.rewards import Reward
from lm_assets.recipe.schema import Evaluation

SIDES = ("base", "trained")

Row = dict[str, Any]
"""A question, with each side's prediction."""


def score_prediction(metric: str, question: Row, prediction: Row, function: Reward | None = None) -> Row:
    if metric == "loss":
        return {"summed_loss": sum(prediction["losses"])}
    if metric == "preference":
        sums, sizes = (_by_answer(question, values) for values in (prediction["losses"], question["targets"]))
        scored: Row = {"log_likelihoods": {answer: -loss for answer, loss in sums.items()}}
        if len(sums) == 2:
            scored["likelier"] = sums["chosen"] < sums["rejected"]
            scored["likelier_per_token"] = (
                sums["chosen"] / sizes["chosen"] < sums["rejected"] / sizes["rejected"]
            )
        return scored
    if metric == "multiple_choice":
        likelihoods = -np.array(prediction["losses"])
        per_character = likelihoods / [len(choice) for choice in question["choices"]]
        return {
            "log_likelihoods": likelihoods.tolist(),
            "right": int(likelihoods.argmax()) == question["reference"],
            "right_per_character": int(per_character.argmax()) == question["reference"],
        }
    text = prediction["text"]
    if metric == "judge":  # It scores both sides at once.
        return {"text": text}
    if function:
        asked = (question[key] for key in ("messages", "reference", "fields", "source", "row"))
        return {"text": text, "score": function(Prompt([], *asked), text)}
    rule = RULES[metric]
    score = rule.score(answer := rule.prediction(text), question["reference"])
    return {"text": text} | ({"score": score} if rule.graded else {"answer": answer, "right": bool(score)})


def _by_answer(question: Row, values: list[float]) -> dict[str, float]:
    sums = dict.fromkeys(question["sides"], 0.0)
    for answer, value in zip(question["sides"], values, strict=True):
        sums[answer] += value
    return sums


def rank_by_reward(row: Row) -> None:
    """An answer's reward is its log-likelihood's rise over the base's. A tie is half right, as by chance."""
    for side in SIDES:
        rise = {
            name: likelihood - row["base"]["log_likelihoods"][name]
            for name, likelihood in row[side]["log_likelihoods"].items()
        }
        row[side]["margin"] = rise.get("chosen", 0) - rise.get("rejected", 0)
        row[side]["right"] = (1 + float(np.sign(row[side]["margin"]))) / 2


def summary(metric: str, rows: list[Row]) -> dict[str, Any]:
    """Aggregates an evaluation's rows. Thresholds apply to the first of its `scores`."""
    if metric == "loss":
        targets = [row["targets"] for row in rows]
        loss = _paired(rows, "summed_loss", partial(ratio, sizes=targets), targets)
        raised = {side: {k: v and perplexity(v) for k, v in loss[side].items()} for side in SIDES}
        scores = {"loss": loss, "perplexity": raised}
    elif metric == "judge":
        scores = {"win_rate": _paired([row for row in rows if row["outcome"]], "score", proportion)}
    elif "score" in rows[0]["base"]:
        scores = {metric.rpartition(":")[2]: _paired(rows, "score", partial(mean, bounded=metric in RULES))}
    else:
        kinds = {"accuracy": "right", "accuracy_per_character": "right_per_character"}
        kinds |= {"accuracy_by_likelihood": "likelier", "accuracy_per_token": "likelier_per_token"}
        available = {name: key for name, key in kinds.items() if all(key in row["base"] for row in rows)}
        scores = {name: _paired(rows, key, proportion) for name, key in available.items()}
    return {"examples": len(rows), "higher_is_better": metric != "loss", "scores": scores}


def _paired(
    rows: list[Row], key: str, estimate: Callable[[list[float]], Score], sizes: list[int] | None = None
) -> dict[str, Score]:
    values = {side: [float(row[side][key]) for row in rows] for side in SIDES}
    scores = {side: estimate(side_values) for side, side_values in values.items()}
    changes = np.subtract(values["trained"], values["base"]).tolist()
    return scores | {"change": ratio(changes, sizes or [1] * len(rows))}


def harness_summary(sides: dict[str, dict[str, Any]]) -> dict[str, Any]:
    scores = {
        name: {side: around(*sides[side]["scores"][name]) for side in SIDES}
        for name in sides["trained"]["scores"]
    }
    return {key: sides["trained"][key] for key in ("examples", "higher_is_better")} | {"scores": scores}


class ThresholdCheck(NamedTuple):
    check: str
    passed: bool
    reason: str


def check_names(entry: Evaluation) -> dict[str, str]:
    """The asset check's name for each threshold that the entry sets, by the threshold's key."""
    wanted = {"at_least": entry.at_least is not None, "at_most": entry.at_most is not None}
    wanted["no_worse_than_base"] = entry.no_worse_than_base
    return {key: f"{entry.label}_{key}" for key, is_set in wanted.items() if is_set}


def threshold_checks(entries: tuple[Evaluation, ...], results: dict[str, Any]) -> Iterator[ThresholdCheck]:
    for entry in entries:
        result = results[entry.label]
        name, score = next(iter(result["scores"].items()))
        value, base = score["trained"]["value"], score["base"]["value"]
        unreadable = result.get("counts", {}).get("unreadable")
        unread = f" ({unreadable:,} of {result['examples']:,} rows have no verdict)" if unreadable else ""
        for key, check in check_names(entry).items():
            bound = base if key == "no_worse_than_base" else getattr(entry, key)
            floor = result["higher_is_better"] if key == "no_worse_than_base" else key == "at_least"
            wanted = f"{'at least' if floor else 'at most'} {bound:.4g}"
            wanted += ", as the base's is" if key == "no_worse_than_base" else ""
            passed = value >= bound if floor else value <= bound
            yield ThresholdCheck(
                check, passed, f"{entry.label}: {name} is {value:.4g}, and must be {wanted}{unread}"
            )


def table(results: dict[str, Any]) -> list[list[str]]:
    def shown(score: Score | None) -> str:
        if not score:
            return ""
        interval = "" if score["low"] is None else f" ({score['low']:.4g} to {score['high']:.4g})"
        return f"{score['value']:.4g}{interval}"

    rows = [["Evaluation", "Examples", "Score", "Base", "Trained", "Change"]]
    for label, result in results.items():
        start = [label, f"{result['examples']:,}"]
        for name, score in result["scores"].items():
            rows.append([*start, name, *(shown(score.get(key)) for key in (*SIDES, "change"))])
        rows += [[*start, name, "", f"{count:,}", ""] for name, count in result.get("counts", {}).items()]
    return rows
