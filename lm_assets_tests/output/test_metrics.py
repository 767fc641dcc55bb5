"""`json`, `tool_calls`, named scores and calibration, against hand arithmetic."""

import json

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from lm_assets.data.dataset.index import Prompt
from lm_assets.evaluation.calibration import BINS, calibration_error, fit_calibration
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets_tests import tiny
from lm_assets_tests.evaluation.scripted import say
from lm_assets_tests.project import Project

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("f", "g")]


def scored(tmp_path, monkeypatch, rows, script, metric, **files):
    project = Project(tmp_path / "project", tiny.save(tmp_path / "base", max_position_embeddings=1024))
    project.write("test.jsonl", rows)
    for name, text in files.items():
        project.write(f"{name}.py", text)
    say(monkeypatch, project.model, script)
    entry = {"source": "test.jsonl", "metric": metric}
    project.recipe(adapter={"init": "default"}, train={"steps": 1}, evaluation=[entry])
    result = project.build(asset="evaluation").metrics["results"]["test"]
    return {name: score["trained"]["value"] for name, score in result["scores"].items()}, result


def calling(question, name, arguments):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
    }
    return [{"role": "user", "content": question}, call]


def test_json_is_compared_by_value_and_by_field(tmp_path, monkeypatch):
    answers = {
        "Q1": ({"a": 1, "b": {"c": None}}, '{"b":{"c":null},"a":1.0}'),
        "Q2": ({"a": 1, "b": {"c": "x"}}, '{"a": true, "b": {"c": "x"}}'),
        "Q3": ({"a": 2, "b": {"c": "y"}}, '{"a": 2, "b": {"c": null}}'),
        "Q4": ({"a": 2, "b": {"c": None}}, '{"a": 2,'),
    }
    rows = [{"question": question, "answer": wanted} for question, (wanted, _) in answers.items()]
    scores, result = scored(
        tmp_path, monkeypatch, rows, {key: said for key, (_, said) in answers.items()}, "json"
    )
    assert scores == {"accuracy": 0.25, "valid": 0.75, "field a": 0.5, "field b.c": 0.5}
    assert result["fields"]["b.c"] == {"filled": 2, "accuracy": 0.5}


def test_tool_calls_are_scored_at_each_decision_of_a_conversation(tmp_path, monkeypatch):
    def said(name, arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    ending = [{"role": "tool", "content": "5"}, {"role": "assistant", "content": "It is 5."}]
    talks = [
        calling("Q1", "f", {"x": 1, "y": 2}) + ending,
        calling("Q2", "f", {"x": 1}),
        calling("Q3", "f", {}),
    ]
    talks += [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "No."}] for n in (4, 5)]
    script = {"Q1": said("f", {"y": 2, "x": 1}), "Q2": said("f", {"x": 2}), "Q3": said("g", {})}
    script |= {"Q4": "Sorry.", "Q5": said("f", {})}
    rows = [{"messages": talk, "tools": TOOLS} for talk in talks]
    scores, _ = scored(tmp_path, monkeypatch, rows, script, "tool_calls")
    expected = {"accuracy": 2 / 5, "right_function": 2 / 3, "right_arguments": 1 / 3, "no_call": 1 / 2}
    assert scores == pytest.approx(expected)


def test_a_function_may_give_several_scores_by_name(tmp_path, monkeypatch):
    code = "def of(messages, said, row):\n  return {'long': len(said)} | ({'a': 1} if 'a' in said else {})"
    rows, script = [{"prompt": "Q1"}, {"prompt": "Q2"}], {"Q1": "abc", "Q2": "x"}
    scores, _ = scored(tmp_path, monkeypatch, rows, script, "own.py:of", own=code)
    assert list(scores.items()) == [("long", 2), ("a", 1)]
    assert Reward("own.py:of", code)(Prompt([], [], None, {}, "file", 1), "abcd") == 4


def test_each_metric_is_a_reward(project):
    def reward(name, reference, reply, fields=None):
        return Reward.named(project.path, name)(Prompt([], [], reference, fields or {}, "file", 1), reply)

    assert [reward("labels", "Spam", said) for said in (" spam", "ham")] == [1, 0]
    assert [reward("json", '{"a": 1, "b": 2}', said) for said in ('{"b":2,"a":1}', '{"a": 1}', "{")] == [
        1,
        0,
        0,
    ]
    row = {"messages": calling("Q", "f", {"x": 1}), "tools": TOOLS}
    assert [reward("tool_calls", None, Parts(calls=[Call("f", {"x": x})]), row) for x in (1, 2)] == [1, 0]
    project.write("data/a.jsonl", [row])
    assert (
        len(
            project.recipe(
                objective={"type": "grpo", "rewards": ["tool_calls"], "max_new_tokens": 4}
            ).examples()
        )
        == 1
    )
    project.write("data/a.jsonl", [{"prompt": "Q", "answer": {"a": 1}}])
    assert (
        len(project.recipe(objective={"type": "grpo", "rewards": ["json"], "max_new_tokens": 4}).examples())
        == 1
    )


def test_calibration_is_logistic_regression_and_mends_an_overconfident_model():
    draws = np.random.default_rng(0)
    odds = draws.normal(4, 3, 4000)
    right = draws.random(4000) < 1 / (1 + np.exp(-(0.5 * odds - 0.5)))
    raw = 1 / (1 + np.exp(-odds))
    fitted = fit_calibration(np.log(raw).tolist(), right.tolist())
    oracle = LogisticRegression(C=1e9).fit(odds[:, None], right)
    assert fitted[:2] == pytest.approx((oracle.coef_.item(), oracle.intercept_.item()), abs=0.01)
    accuracy, confidence = calibration_curve(right, raw, n_bins=BINS)
    sizes = np.histogram(raw, BINS, (0, 1))[0]
    assert calibration_error(raw, right) == pytest.approx(
        np.abs(accuracy - confidence) @ sizes[sizes > 0] / 4000
    )
    assert (
        calibration_error([*map(fitted.confidence, np.log(raw))], right)
        < 0.03
        < calibration_error(raw, right)
    )
