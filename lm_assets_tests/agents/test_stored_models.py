"""A stored model in an environment: evaluated beside its base, or as a teacher."""

import json

import pytest

from lm_assets.data.corpus import read_records
from lm_assets.errors import UserError
from lm_assets_tests.agents.vault import ROWS, VAULT, call, expert, running_in, script, with_vault
from lm_assets_tests.chat_server import ChatServer, completion
from lm_assets_tests.project import json_lines
from lm_assets_tests.report.pages import QUICK, content, report

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

SCORED = {"source": "test.jsonl", "metric": "environment"}


def opens_low_codes(prompt, chance):
    """It gives up on a code above 3."""
    reply = expert(prompt, chance)
    return "No." if any(reply == call("unlock", code=code) for code in range(4, 9)) else reply


@pytest.mark.slow
def test_any_model_is_scored_in_an_environment_with_thresholds_and_whole_trajectories(project, monkeypatch):
    written = script(monkeypatch, project.model, opens_low_codes)
    project.write("vault.py", VAULT)
    project.write("test.jsonl", ROWS)
    entry = SCORED | {"environment": "vault.py:Vault", "at_least": 0.5}
    result = project.recipe(**QUICK, evaluation=[entry]).build(asset="evaluation")
    scored = result.metrics["results"]["test"]
    values = {
        name: [score[side]["value"] for side in ("base", "trained")]
        for name, score in scored["scores"].items()
    }
    assert values == {
        "reward": [3 / 8] * 2,
        "turns": [19 / 8] * 2,
        "tool_calls": [11 / 8] * 2,
        "tool_errors": [0, 0],
    }
    assert scored["endings"] == {"base": {"answered": 8}, "trained": {"answered": 8}}
    first = json_lines(result.path / "test.jsonl")[0]["trained"]["messages"]
    assert [turn["content"] for turn in first] == [
        "Open the vault. Be quick.",
        "",
        "It is 1.",
        "",
        "Open.",
        "Done.",
    ]
    with pytest.raises(UserError, match=r"reward is 0\.375, and must be at least 0\.5"):
        project.build(asset="merged_model")
    (card, *_) = content(report(project, "default"))["evaluations"][0]["sheet"]["cards"]
    titles = ["environment", "call", "result of peek", "call", "result of unlock"]
    assert [turn["title"] for turn in card["answers"][1]["trajectory"]] == titles
    assert "→ It is 4." in project.command("answers", "default")

    written.clear()
    project.write("test.jsonl", [*ROWS, ROWS[0] | {"code": 0}])
    project.build(asset="evaluation")
    assert len(written) == 2 * 3 and not running_in(project.path)  # Only the new row is played.


@pytest.mark.slow
def test_an_agent_is_evaluated_by_its_own_environment_and_rewards(project, monkeypatch):
    script(monkeypatch, project.model, expert)
    project.write("more.py", "def turns(messages, answer, row): return len(messages)")
    objective = {"rewards": ["more.py:turns"], "reward_weights": [-0.1]}
    result = with_vault(project, objective=objective, data={"validation": 2}).build(asset="evaluation")
    scores = result.metrics["results"]["validation"]["scores"]
    assert [scores[name]["trained"]["value"] for name in ("reward", "reward/turns", "reward/Vault")] == [
        0.5,
        5,
        1,
    ]
    with_vault(
        project,
        objective=objective,
        data={"validation": 2},
        evaluation=[{"metric": "environment", "max_turns": 2}],
    )
    limited = project.build(asset="evaluation").metrics["results"]["validation"]
    assert limited["endings"]["trained"] == {"max_turns": 2} and "lora_adapter" not in project.built


def test_an_entry_needs_an_environment_that_gives_a_reward(project):
    project.write("test.jsonl", ROWS)
    with pytest.raises(UserError, match=r"evaluation\.0\.environment: is required"):
        project.recipe(evaluation=[SCORED]).graph()
    project.write("vault.py", VAULT.replace("get_reward", "_reward"))
    with pytest.raises(UserError, match=r"evaluation\.environment: has no method `get_reward`"):
        project.recipe(**QUICK, evaluation=[SCORED | {"environment": "vault.py:Vault"}]).build(
            asset="evaluation"
        )
    assert not (project.path / "outputs/default/lora_adapter").exists()


def taught(project, teacher):
    project.write("vault.py", VAULT)
    project.write("tasks.jsonl", ROWS)
    source = {"path": "tasks.jsonl", "answered_by": teacher, "answers": {"environment": "vault.py:Vault"}}
    graph = project.recipe(**QUICK, data={"sources": [source], "validation": 1}).graph()
    return project.build_node(graph.file_node("teacher_answers", graph.resolved.sources[0]))


def assert_successes_are_rows(project, result):
    records = {row: record for row, _, record in read_records(result.path)}
    assert list(records) == [1, 2, 3] and result.metrics["answers_left_out"] == {"low reward": 5}
    assert [turn["content"] for turn in records[2].messages] == [
        "Open the vault. Be quick.",
        "",
        "It is 2.",
        "",
        "Open.",
        "Done.",
    ]
    assert records[2].messages[3]["tool_calls"][0]["function"] == {"name": "unlock", "arguments": {"code": 2}}
    assert [tool["function"]["name"] for tool in records[2].tools] == ["peek", "unlock"]
    assert sorted(example["split"] for example in project.examples()) == ["train", "train", "validation"]
    assert not running_in(project.path)


def test_a_local_teachers_successes_become_supervised_rows(project, monkeypatch):
    script(monkeypatch, project.model, opens_low_codes)
    assert_successes_are_rows(project, taught(project, str(project.model)))


@pytest.mark.slow
def test_a_served_teacher_plays_and_is_asked_nothing_twice(project):
    def teacher(last):
        text = opens_low_codes(f"<tool_response>\n{last}", None)
        if not text.startswith("<tool_call>"):
            return text
        function = json.loads(text.split("\n")[1])
        made = {"id": "x", "function": function | {"arguments": json.dumps(function["arguments"])}}
        return completion("", "tool_calls", tool_calls=[made])

    with ChatServer(teacher) as server:
        assert_successes_are_rows(project, result := taught(project, server.model))
        assert len(server.asked()) == 1 + 8 + 3
        (result.path / "manifest.json").unlink()
        assert_successes_are_rows(project, taught(project, server.model))
        assert not server.asked()
