"""Scores the trained model's predictions beside the base's, and checks the scores against thresholds."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from lm_assets.data.dataset.index import Prompt
from lm_assets.data.output.json_schema import Schema
from lm_assets.data.output.spec import Calibration, OutputSpec
from lm_assets.errors import UserError
from lm_assets.evaluation.answer_rules import RULES, Expected
from lm_assets.evaluation.intervals import Score, around, mean, paired_change, perplexity, proportion, ratio
from lm_assets.evaluation.json_scores import add_field_scores, filled_fields
from lm_assets.evaluation.label_scores import label_figures
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets.recipe.schema import Evaluation

SIDES = ("base", "trained")

Row = dict[str, Any]
"""A question, with each side's prediction."""


def score_prediction(metric: str, question: Row, prediction: Row, function: Reward | None = None) -> Row:
    if not np.isfinite(prediction.get("losses", ())).all():
        raise UserError(
            f"{question['source']}, row {question['row']}: a model's loss is not finite, so it has no score. "
            "If `train.precision` is fp16, use bf16 or fp32."
        )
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
    if metric == "environment":  # It was scored as it was played.
        return prediction
    written = {
        key: value for key, value in prediction.items() if key not in ("score", "scores", "answer", "right")
    }
    if metric == "judge":  # It scores both sides at once.
        return written
    reply = reply_of(prediction)
    if function:
        asked = (question[key] for key in ("messages", "reference", "fields", "source", "row"))
        given = function.scores(Prompt([], *asked), reply)
        if isinstance(given, dict):
            return written | {"score": next(iter(given.values())), "scores": given}
        return written | {"score": given}
    rule = RULES[metric]
    answer, score = rule.grade(reply, Expected(question["reference"], question.get("wants_calls", False)))
    return written | ({"score": score} if rule.graded else {"answer": answer, "right": bool(score)})


def add_details(metric: str, rows: list[Row], output: OutputSpec | None) -> None:
    """Adds what takes more than one row to know. `output` is the trained model's, with its calibration."""
    calibrations = Calibration(), output.calibration if output else Calibration()
    for side, calibration in zip(SIDES, calibrations, strict=True):
        for prediction in (row[side] for row in rows if "log_probability" in row[side]):
            prediction["confidence"] = calibration.confidence(prediction["log_probability"])
    if metric == "json":
        add_field_scores(rows, SIDES, Schema(output.schema) if output and output.schema else None)
    if metric == "tool_calls":
        for row, side in product(rows, SIDES):
            row[side]["scores"] = _call_scores(row, row[side])


def _call_scores(row: Row, prediction: Row) -> dict[str, bool]:
    if not row.get("wants_calls"):
        return {"no_call": prediction["right"]}
    wanted = sorted(line.partition("(")[0] for line in row["reference"].split("\n"))
    called = sorted(call["name"] for call in prediction.get("calls", ()))
    return {"right_function": called == wanted, "right_arguments": prediction["right"]}


def reply_of(prediction: Row) -> Parts:
    """The parsed reply in a stored prediction. An older one has only its text."""
    if "content" not in prediction:
        return Parts.of({"role": "assistant", "content": prediction["text"]})
    calls = [Call(**call) for call in prediction.get("calls", ())]
    return Parts(prediction.get("reasoning", ""), prediction["content"], calls, prediction["cut_off"])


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
    elif "score" in rows[0]["base"] and all("scores" in row[side] for row in rows for side in SIDES):
        scores = {}
    elif "score" in rows[0]["base"]:
        scores = {metric.rpartition(":")[2]: _paired(rows, "score", partial(mean, bounded=metric in RULES))}
    else:
        kinds = {"accuracy": "right", "accuracy_per_character": "right_per_character"}
        kinds |= {"accuracy_by_likelihood": "likelier", "accuracy_per_token": "likelier_per_token"}
        available = {name: key for name, key in kinds.items() if all(key in row["base"] for row in rows)}
        scores = {name: _paired(rows, key, proportion) for name, key in available.items()}
    scores |= _named_scores(rows)
    result = {"examples": len(rows), "higher_is_better": metric != "loss", "scores": scores}
    if metric == "labels":
        result |= (figures := label_figures(rows, SIDES)) | {"scores": scores | figures["scores"]}
    if metric == "json":
        result["fields"] = filled_fields(rows, "trained")
    if metric == "environment":
        result["endings"] = {side: Counter(row[side]["ending"] for row in rows) for side in SIDES}
    if "cut_off" in rows[0]["base"]:
        result["cut_off"] = {side: sum(row[side]["cut_off"] for row in rows) for side in SIDES}
    return result


def _named_scores(rows: list[Row]) -> dict[str, dict[str, Score]]:
    """The mean of each name in the rows' `scores`, over the rows in which both models have it."""
    named = [{side: row[side].get("scores", {}) for side in SIDES} for row in rows]
    scores = {}
    for name in dict.fromkeys(name for row in named for name in row["trained"]):
        if having := [row for row in named if name in row["base"] and name in row["trained"]]:
            scores[name] = _paired(having, name, partial(mean, bounded=False))
    return scores


def _paired(
    rows: list[Row], key: str, estimate: Callable[[list[float]], Score], sizes: list[int] | None = None
) -> dict[str, Score]:
    values = {side: [float(row[side][key]) for row in rows] for side in SIDES}
    scores = {side: estimate(side_values) for side, side_values in values.items()}
    changes = np.subtract(values["trained"], values["base"]).tolist()
    return scores | {"change": paired_change(changes, sizes)}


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
    # Dagster allows only ASCII in a check's name.
    label = re.sub(r"[^\0-\x7f]", lambda character: f"u{ord(character[0]):04x}", entry.label)
    return {key: f"{label}_{key}" for key, is_set in wanted.items() if is_set}


def check_descriptions(entry: Evaluation) -> dict[str, str]:
    """What each of the entry's checks asks for, by the check's name."""
    wanted = {"no_worse_than_base": "no worse than the base model's"}
    wanted |= {
        key: f"{key.replace('_', ' ')} {getattr(entry, key) or 0:g}" for key in ("at_least", "at_most")
    }
    return {
        name: f"The score of `{entry.label}` must be {wanted[key]}, or the model cannot be exported."
        for key, name in check_names(entry).items()
    }


def threshold_checks(entries: tuple[Evaluation, ...], results: dict[str, Any]) -> Iterator[ThresholdCheck]:
    for entry in entries:
        result = results[entry.label]
        name, score = next(iter(result["scores"].items()))
        value, base = score["trained"]["value"], score["base"]["value"]
        counts = {
            "rows have no verdict": result.get("counts", {}).get("unreadable"),
            "answers were cut off": result.get("cut_off", {}).get("trained"),
        }
        remarks = [f"{count:,} of {result['examples']:,} {what}" for what, count in counts.items() if count]
        unread = f" ({'; '.join(remarks)})" if remarks else ""
        for key, check in check_names(entry).items():
            bound = base if key == "no_worse_than_base" else getattr(entry, key)
            floor = result["higher_is_better"] if key == "no_worse_than_base" else key == "at_least"
            wanted = f"{'at least' if floor else 'at most'} {bound:.4g}"
            wanted += ", as the base's is" if key == "no_worse_than_base" else ""
            passed = value >= bound if floor else value <= bound
            yield ThresholdCheck(
                check, passed, f"{entry.label}: {name} is {value:.4g}, and must be {wanted}{unread}"
            )


def label_tables(results: dict[str, Any]) -> Iterator[tuple[str, list[list[str]]]]:
    """The tables of the trained model's mistakes and of its figures for each label, with their titles."""
    for name, result in results.items():
        if pairs := result.get("confusions"):
            rows = [[pair["reference"], pair["answer"], f"{pair['rows']:,}"] for pair in pairs]
            yield f"{name}: confusions", [["Label", "Taken for", "Rows"], *rows]
        if labels := result.get("labels"):
            rows = [
                [label, *(f"{own[key]:.3f}" for key in ("precision", "recall", "f1")), f"{own['support']:,}"]
                for label, own in sorted(labels.items(), key=lambda entry: entry[1]["f1"])
            ]
            yield f"{name}: labels", [["Label", "Precision", "Recall", "F1", "Rows"], *rows]


def table(results: dict[str, Any]) -> list[list[str]]:
    def shown(score: Score | None) -> str:
        if not score:
            return ""
        interval = "" if score["low"] is None else f" ({score['low']:.4g} to {score['high']:.4g})"
        return f"{score['value']:.4g}{interval}"

    rows = [["Evaluation", "Examples", "Score", "Base", "Trained", "Change"]]
    for label, result in results.items():
        start = [label + " (training rows)" * result.get("training_rows", False), f"{result['examples']:,}"]
        for name, score in result["scores"].items():
            rows.append([*start, name, *(shown(score.get(key)) for key in (*SIDES, "change"))])
        rows += [[*start, name, "", f"{count:,}", ""] for name, count in result.get("counts", {}).items()]
        if endings := result.get("endings"):
            for ending in sorted({*endings["base"], *endings["trained"]}):
                rows.append(
                    [*start, f"ending/{ending}", *(f"{endings[side].get(ending, 0):,}" for side in SIDES), ""]
                )
        elif any((cut_off := result.get("cut_off", {})).values()):
            rows.append([*start, "cut_off", *(f"{cut_off[side]:,}" for side in SIDES), ""])
    return rows
