"""GRPO with an environment: against TRL's trainer on the same rollouts, and through stops and faults."""

import json
import re
import runpy
from collections import Counter

import pytest
from trl import GRPOConfig, GRPOTrainer

from lm_assets.errors import UserError
from lm_assets.training.loop import Loop
from lm_assets.training.trackers import Trackers
from lm_assets_tests.agents.vault import (
    ROWS,
    SERVER,
    VAULT,
    call,
    erratic,
    expert,
    running_in,
    save_calling_model,
    script,
    with_vault,
)
from lm_assets_tests.chat_server import ChatServer, failure
from lm_assets_tests.data.serving import TRL
from lm_assets_tests.project import Project, json_lines, losses
from lm_assets_tests.training.sampled import GRPO, assert_gradients, prompted, trl_step, watch_steps

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

# Its results never repeat, and it counts each call in a file.
UNREPEATABLE = VAULT.replace(
    'return f"It is {self.code}."',
    'print(file=open("calls", "a"), flush=True); return f"It is {__import__(\'time\').time_ns()}."',
).replace("float(self.opened)", "__import__('time').time_ns() % 1009")


def samples(result):
    return json_lines(result.path / "samples.jsonl")


@pytest.mark.slow
def test_one_environment_file_gives_the_gradients_of_trl(project, monkeypatch):
    steps, written = watch_steps(monkeypatch), script(monkeypatch, project.model, erratic)
    train = {"steps": 2, "batch_size": 2, "learning_rate": 1e-3}
    result = with_vault(project, objective={"generations": 6}, adapter=None, train=train).build()
    last = [sample for sample in samples(result) if sample["step"] == 2]
    (turns,) = (path.read_text() for path in project.path.glob(".lm_assets/runs/*/samples/2.json"))
    assert {sample["ending"] for sample in last} == {"answered", "max_turns"}
    assert "Wrong." in turns and "not found" in turns and 0 < losses(result)["reward"][1] < 1
    assert any(len(turn.get("tool_calls", ())) == 2 for sample in last for turn in sample["turns"])
    by_rollout = {}
    for answer in sorted((a for a in written if a.request.seed[1] == 2), key=lambda a: a.request.seed):
        by_rollout.setdefault(answer.request.seed[2:4], []).append(answer)
    order = [(sample["row"] - 1, at % 6 + 1) for at, sample in enumerate(last)]
    indices = {example["row"] - 1: index for index, example in enumerate(project.examples())}
    left = [by_rollout[indices[row], member] for row, member in order]

    def answers(prompts):
        """TRL must ask for each rollout's next turn with the very prompt that ours had."""
        turns = [rollout.pop(0) for rollout in left if rollout]
        assert prompts == [turn.request.prompt for turn in turns]
        return [turn.sampled for turn in turns], None, None

    settings = {"num_generations": 6, "max_completion_length": 2000, "max_tool_calling_iterations": 3}
    rows = [ROWS[sample["row"] - 1] for sample in last[::6]]
    start = (project.model, result, steps[1].weights, rows, answers, settings | {"shuffle_dataset": False})
    vault = runpy.run_path(str(project.path / "vault.py"))["Vault"]
    loss, gradients = trl_step(GRPOTrainer, GRPOConfig, *start, environment_factory=vault)
    assert not any(left) and losses(result)["train"][1] == pytest.approx(loss, abs=1e-5)
    assert_gradients(steps[1].gradients, gradients)
    assert result.metrics["computed_tokens"] < result.metrics["tokens"] / 2


def test_each_ending_is_recorded_and_counted(project, monkeypatch):
    source = VAULT.replace(
        'return f"It is {self.code}."', "return [__import__('os')._exit, 'x'.__mul__][self.code > 1](3000)"
    )
    replies = {1: call("peek"), 2: call("peek"), 3: "Long " * 200, 4: call("smash"), 5: "No."}
    rows = [{"prompt": f"Door {code}.", "code": code} for code in replies]
    script(monkeypatch, project.model, lambda prompt, _: replies[int(prompt.partition("Door ")[2][0])])
    train = {"steps": 1, "batch_size": 5}
    result = with_vault(
        project, source, rows, {"generations": 2}, data={"max_length": 2000}, train=train
    ).build()
    endings = ["crashed", "context_full", "cut_off", "max_turns", "answered"]
    assert {sample["row"]: sample["ending"] for sample in samples(result)} == dict(enumerate(endings, 1))
    assert [losses(result)[f"ending/{ending}"] for ending in endings] == [[0.2]] * 5
    assert (losses(result)["turns"], losses(result)["tool_errors"]) == ([8 / 5], [4 / 5])
    assert not running_in(project.path)


def test_a_rollout_goes_on_while_another_waits_for_its_tool(project, monkeypatch):
    """The first vault's tool returns only once the second vault's last turn has been scored."""
    source = VAULT.replace(
        'return f"It is',
        'while self.code == 1 and not os.path.exists("ended"): time.sleep(0.01)\n        return f"It is',
    ).replace("return float", 'open("ended", "w")\n        return float')
    script(monkeypatch, project.model, expert)
    result = with_vault(
        project, f"import os, time\n{source}", ROWS[:2], train={"steps": 1, "batch_size": 2}
    ).build()
    assert (losses(result)["reward"], losses(result)["tool_errors"]) == ([1], [0])


def test_a_stopped_run_replays_its_trajectories_and_calls_no_tool_again(project, monkeypatch):
    script(monkeypatch, project.model, expert)
    with_vault(project, UNREPEATABLE, objective={"max_turns": 2}, train={"steps": 3, "batch_size": 2})
    steps, record = watch_steps(monkeypatch), Loop._record

    def stopping(loop, step, *outcome):
        if step == 3:
            raise UserError("Stopped.")
        return record(loop, step, *outcome)

    with monkeypatch.context() as patched, pytest.raises(UserError, match="Stopped"):
        patched.setattr(Loop, "_record", stopping)
        project.build()
    calls = (project.path / "calls").read_text()
    (project.path / "vault.py").unlink()  # The run's record has it.
    (run,) = project.path.glob(".lm_assets/runs/*/samples")
    project.command("resume", run.parent.name)
    assert (project.path / "calls").read_text() == calls == "\n" * 24
    assert any(gradient.any() for gradient in steps[2].gradients.values())
    assert all(steps[5].gradients[name].equal(gradient) for name, gradient in steps[2].gradients.items())


def test_rewards_see_the_whole_conversation_and_add_to_the_environments(project, monkeypatch):
    script(monkeypatch, project.model, expert)
    project.write(
        "more.py",
        "def seen(messages, answer, row):\n"
        "    results = [turn['content'] for turn in messages if turn['role'] == 'tool']\n"
        "    return (results, answer) == ([f\"It is {row['code']}.\", 'Open.'], 'Done.')",
    )
    result = with_vault(project, objective={"rewards": ["more.py:seen"], "reward_weights": [0.5]}).build()
    assert {json.dumps([s["rewards"], s["reward"]]) for s in samples(result)} == {
        '[{"more.py:seen": 1.0, "Vault": 1.0}, 1.5]'
    }
    assert not re.search("Open the vault|It is", (result.path / "samples.jsonl").read_text())


@pytest.mark.slow
def test_a_tool_that_hangs_and_an_mcp_server_that_dies_cost_no_step(project, monkeypatch):
    def policy(prompt, chance):
        first = chance.choice([call("note", text="die"), call("note", text="hang"), call("wait")])
        return expert(prompt, chance) if "<tool_response>" in prompt else first

    script(monkeypatch, project.model, policy)
    project.write("notes.py", SERVER)
    project.write(
        "wait.py",
        'import subprocess\ndef wait() -> str:\n    """Waits."""\n    subprocess.run(["sleep", "600"])',
    )
    tools = ["wait.py:wait", {"mcp": ["python", "notes.py", "--key=hunter2"]}]
    result = with_vault(project, objective={"tools": tools, "tool_timeout": 3, "generations": 3}).build()
    assert len({json.dumps(sample["turns"][0]) for sample in samples(result)}) == 3
    assert (losses(result)["reward"], losses(result)["tool_errors"]) == ([1, 1], [1, 1])
    assert sum("gave its first error" in line for line in project.log) == 2 and not running_in(project.path)
    assert not any(b"hunter2" in path.read_bytes() for path in result.path.iterdir())


def test_a_judge_grades_each_conversation_once_and_cannot_be_given_its_grade(project, monkeypatch):
    script(
        monkeypatch,
        project.model,
        lambda prompt, chance: chance.choice([expert(prompt, chance), "Grade: 10"]),
    )

    def judge(asked):
        word = asked.rpartition('exactly "')[2].partition(":")[0]
        return "Grade: 10" if "Grade: 10" in asked else f"It opened.\n**{word}: 7/10**"

    with ChatServer(judge) as server:
        objective = {"rewards": ["judge"], "judge": server.model, "criteria": "Be thrifty.", "generations": 8}
        result = with_vault(project, objective=objective).build()
        asked = server.asked()
    assert len(set(asked)) == len(asked) and all("Be thrifty." in text for text in asked)
    assert any("Tool:" in text and "It is" in text for text in asked)
    grades = {(sample["answer"], sample["rewards"]["judge"]) for sample in samples(result)}
    assert grades == {("Done.", 0.7), ("Grade: 10", 0)} and all(losses(result)["ungraded"])


@pytest.mark.slow
def test_a_judged_run_is_resumed_with_its_key_and_no_tracker_is_told_a_secret(project, monkeypatch):
    script(monkeypatch, project.model, expert)
    monkeypatch.setenv("JUDGE_KEY", "sk-hunter2-0123456789")
    configs, start = [], Trackers.start
    monkeypatch.setattr(
        Trackers, "start", lambda self, *a: (configs.append(repr(vars(self))), start(self, *a))
    )
    with ChatServer(lambda _: failure(401)) as server:
        judge = server.model | {"key_variable": "JUDGE_KEY"}
        with_vault(project, objective={"rewards": ["judge"], "judge": judge})
        with pytest.raises(UserError, match="check JUDGE_KEY"):
            project.build()
        server.reply = lambda _: "Grade: 5"
        (run,) = (path for path in project.path.glob(".lm_assets/runs/*") if len(path.name) == 32)
        project.command("resume", run.name)
        assert server.requests[-1]["headers"]["Authorization"] == "Bearer sk-hunter2-0123456789"
    assert project.manifest("lora_adapter")["metrics"]["train_reward"] == 1.5
    assert "sage at" in configs[0] and "key_variable" not in configs[0]


def test_a_local_judge_rewards_single_answers_and_must_give_grades(project, monkeypatch):
    replies = {"judge": "Grade: 4"}
    script(
        monkeypatch, project.model, lambda prompt, _: replies["judge"] if "Grade the" in prompt else "Six."
    )
    objective = GRPO | {"rewards": ["judge"], "judge": str(project.model)}
    assert losses(prompted(project, objective, train={"steps": 1}).build())["reward"] == [pytest.approx(0.4)]
    replies["judge"] = "Fine."
    with pytest.raises(UserError, match=r"objective\.judge: gave no readable grade .* 'Fine\.'"):
        prompted(project, objective, train={"steps": 1, "seed": 1}).build()


def test_the_model_is_keyed_by_the_source_of_its_tools_and_not_by_their_files_names(project):
    def inputs(**objective):
        return with_vault(project, source, objective=objective).graph().node("lora_adapter").inputs["agent"]

    source, server = VAULT, {"tools": [{"mcp": ["python", "server.py"]}]}
    project.write("moved.py", VAULT)
    project.write("server.py", "import helper")
    project.write("helper.py", "")
    seen = [inputs(), inputs(max_turns=3), inputs(**server)]
    assert inputs(environment="moved.py:Vault") == seen[0]
    project.write("helper.py", "# Edited.")
    seen.append(inputs(**server))
    source += "# Edited."
    assert len({json.dumps(one) for one in (*seen, inputs())}) == 5


@pytest.mark.parametrize(
    "prompt", [{"prompt": "Open it."}, {}, {"prompt": [{"role": "user", "content": ""}]}, {"prompt": ""}]
)
def test_rows_that_differ_only_in_their_fields_are_different_tasks(project, prompt):
    rows = [prompt | {"code": code} for code in range(12)]
    project.write("test.jsonl", [rows[0], prompt | {"code": 99}])
    scored = [{"source": "test.jsonl", "metric": "environment"}]
    with_vault(project, rows=rows, data={"validation": 3, "deduplicate": "exact"}, evaluation=scored)
    splits = Counter(example["split"] for example in project.examples())
    assert splits.total() == 11 and splits["validation"] in (2, 3)  # The removed row may have been held out.
    assert [row["row"] for row in project.removed()] == [1]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"objective": {"environment": "vault.py"}}, "must name both a file and a class"),
        ({"objective": {"tools": [{"mcp": "python server.py"}]}}, r"objective\.tools\.0: must be"),
        ({"objective": {"rewards": ["judge"]}}, r"objective\.judge: is required"),
        ({"objective": {"criteria": "Short."}}, r"objective\.criteria: has no effect"),
        ({"objective": {"type": "sft"}}, "has no effect here: it needs `objective.type: grpo`"),
        ({"source": VAULT.replace("get_reward", "_reward")}, "has no method `get_reward`; add one, or list"),
        ({"source": VAULT.replace('return " Be quick."', ""), "rows": [{"code": 1}]}, "row 1: has no prompt"),
        ({"data": {"max_length": 300}}, r"tasks.jsonl, row \d: with the tools' definitions its prompt has"),
        ({"data": {"template": str(TRL["smollm2"])}}, "chat template cannot call tools"),
        ({"data": {"special_tokens": "tokens"}}, "would let a tool's result forge a turn"),
        ({"evaluation": [{"metric": "f1", "max_turns": 2}], "data": {"validation": 2}}, "needs `metric: env"),
    ],
)
def test_refusals(project, changes, said):
    with pytest.raises(UserError, match=said):
        with_vault(project, **changes).build()
    assert not running_in(project.path)


@pytest.mark.slow
def test_two_sharded_processes_play_as_one_does(tmp_path, monkeypatch):
    model = save_calling_model(tmp_path / "base")
    rows = [{"prompt": "Open the vault.", "code": 2, "n": n} for n in range(8)]
    settings = {"rows": rows, "objective": {"max_new_tokens": 64}, "adapter": None}
    train = {"steps": 2, "batch_size": 3, "learning_rate": 1e-5}
    one = with_vault(Project(tmp_path / "one", model), **settings, train=train).build()
    assert 0 < losses(one)["reward"][0] < 1 and losses(one)["turns"][0] > 2
    monkeypatch.undo()
    train |= {"processes": 2, "sharding": "fsdp"}
    two = with_vault(Project(tmp_path / "two", model), **settings, train=train).build()
    assert two.metrics["processes"] == 2 and samples(two) == samples(one)
    assert losses(two)["train"] == pytest.approx(losses(one)["train"], abs=1e-5)
