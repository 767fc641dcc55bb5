"""The stage that puts a teacher's answers into a source."""

import json
import shutil
from itertools import cycle

import pytest
from transformers import AutoTokenizer

from lm_assets.errors import UserError
from lm_assets_tests.chat_server import completion
from lm_assets_tests.project import ORDERS, trained_text
from lm_assets_tests.teacher.taught import FILE, answers, in_capitals, questions, replies, teach

pytestmark = pytest.mark.filterwarnings("ignore")

STAGE = f"teacher_answers[{FILE}]"
SERVER = {"url": "http://127.0.0.1:1/v1", "name": "sage"}


def test_it_trains_on_the_tokens_of_a_file_that_held_the_answers(project, server):
    asked = questions(5)
    project.write("data/own.jsonl", ORDERS[:3])
    project.write("whole.jsonl", [{"prompt": own, "completion": own.upper()} for own in asked])
    teach(project, server.model, asked)
    for name, source in (("default", {"path": FILE, "answered_by": server.model}), ("plain", "whole.jsonl")):
        project.recipe(name, data={"sources": [source, "data/own.jsonl"], "system": "Shout."})
    taught, plain = (
        [own | {"source": ""} for own in project.examples(name)] for name in ("default", "plain")
    )
    assert taught == plain
    assert len(taught) == 8
    assert [request["messages"][0]["content"] for request in server.requests] == ["Shout."] * 5
    assert "teacher_answers" not in project.graph("plain").layout


def test_plan_counts_and_only_what_is_missing_is_asked(project, server):
    asked = questions(70)
    teach(project, server.model, [*asked, asked[0]])
    entries = json.loads(project.command("plan", "default", "--json"))
    assert [own["asset"] for own in entries][1:4] == ["raw_corpus", "teacher_answers", "packed_shards"]
    assert entries[2]["requests"] == 70
    assert not server.asked()
    assert not (project.path / ".lm_assets").exists()
    answers(project)
    assert server.asked() == asked
    assert len([*project.path.glob(".lm_assets/replies/*/*")]) == 1

    (project.path / FILE).unlink()
    more = [*questions(10, 70), *reversed(asked)]
    teach(project, server.model | {"concurrency": 2}, more, path="data/renamed.csv")
    project.command("gc", "--delete")
    assert not [*project.path.glob(".lm_assets/results/teacher_answers/*")]
    assert "it sends 10 requests" in project.command("plan", "default")
    assert answers(project) == in_capitals(more)
    assert server.asked() == more[:10]


def test_a_shared_store_keeps_the_replies_for_every_machine(project, server, tmp_path):
    project.write("lm_assets.yaml", f"store: memory://{tmp_path.name}")
    answers(teach(project, server.model, questions(70)))
    shutil.rmtree(project.path / ".lm_assets")
    server.asked()
    assert answers(teach(project, server.model, questions(71))) == in_capitals(questions(71))
    assert server.asked() == questions(1, 70)


def test_a_damaged_file_of_replies_costs_only_itself_and_a_newer_one_is_refused(project, server):
    answers(teach(project, server.model, questions(3)))
    first, second, _ = project.path.glob(".lm_assets/replies/*/*")
    first.write_text(first.read_text().replace("QUESTION", "ALTERED"))
    server.asked()
    assert answers(teach(project, server.model, questions(4))) == in_capitals(questions(4))
    assert len(server.asked()) == 2
    second.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer lm_assets"):
        answers(teach(project, server.model, questions(5)))


def test_cut_off_and_empty_answers_are_left_out_and_a_higher_limit_asks_only_for_them(project, server):
    script = {"long": completion("Once", "length", 8), "mute": completion("", reasoning_content="Hm.")}
    server.reply = lambda question: script.get(question, "Yes.")
    teach(project, server.model, ["fine", "long", "mute"], {"max_new_tokens": 8})
    assert [example["row"] for example in project.examples()] == [1]
    assert [(own["row"], own["reason"]) for own in project.removed()] == [
        (2, "the teacher's answer is cut off"),
        (3, "the teacher's answer is empty"),
    ]
    assert "2 rows left out" in project.command("inspect", "default")
    assert {(own["max_tokens"], own["temperature"]) for own in server.requests} == {(8, 0)}
    assert server.asked() == ["fine", "long", "mute", "mute", "mute"]
    answers(teach(project, server.model, ["new", "fine", "long", "mute"], {"max_new_tokens": 8}))
    assert server.asked() == ["new"]
    script.clear()
    assert len(answers(teach(project, server.model, answers={"max_new_tokens": 99}))) == 4
    assert server.asked() == ["long", "mute"]
    assert not answers(teach(project, server.model, answers={"max_new_tokens": 2}))
    assert not server.asked()


def test_a_reward_filters_samples_and_changing_it_asks_nothing(project, server):
    said = cycle(["It is #### 4", "It is #### 5", "Surely it is #### 4", "It is #### 4"])
    server.reply, model = lambda question: next(said), server.model | {"concurrency": 1}
    project.write(FILE, "question,answer,most\n2+2?,#### 4,20\n")
    project.write(
        "rewards.py", "def long(messages, answer, row):\n    return len(answer) / int(row['most'])\n"
    )
    teach(project, model, answers={"samples": 4, "reward": "gsm8k"})
    assert answers(project) == ["It is #### 4", "Surely it is #### 4"]
    assert f"{FILE}: 1 rows hold an answer, which serves only as the reward's reference." in project.log
    assert [own["reason"] for own in project.removed()] == [
        "the teacher's answer 2 of 4 has a reward of 0, below `answers.min_reward`",
        "the teacher's answer 4 of 4 repeats another",
    ]
    assert [(own["temperature"], len(own["messages"])) for own in server.requests] == [(1, 1)] * 4
    server.asked()
    teach(
        project, model, answers={"samples": 4, "reward": "rewards.py:long", "min_reward": 0, "keep": "best"}
    )
    assert "it sends 0 requests" in project.to_build()[STAGE]
    assert answers(project) == ["Surely it is #### 4"]
    assert not server.asked()


def test_a_reward_that_cannot_work_is_found_before_anything_is_asked(project, server):
    with pytest.raises(UserError, match=r"row 1\b.*: has no answer for the reward"):
        answers(teach(project, server.model, questions(2), {"reward": "gsm8k"}))
    assert not server.asked()


def test_reasoning_and_tool_calls_are_kept_and_a_rows_own_answer_is_replaced(project, server):
    tools = [{"type": "function", "function": {"name": "brew", "parameters": {"type": "object"}}}]
    call = {"id": "c1", "type": "function", "function": {"name": "brew", "arguments": {"cups": 2}}}
    sent = call | {"function": {"name": "brew", "arguments": '{"cups": 2}'}}
    script = {
        "Tea?": completion(None, "tool_calls", tool_calls=[sent], reasoning="Two cups."),
        "Ready.": "<think>It is done.</think>\nHere you are.",
    }
    server.reply, user = script.get, {"role": "user", "content": "Tea?"}
    called = [user, {"role": "assistant", "content": "", "tool_calls": [call]}]
    called.append({"role": "tool", "tool_call_id": "c1", "content": "Ready."})
    rows = [[user, {"role": "assistant", "content": "No."}], called]
    project.write("data/a.jsonl", [{"messages": own, "tools": tools} for own in rows])
    model = server.model | {"concurrency": 1, "extra_body": {"top_p": 0.5}}
    assert replies(teach(project, model, path="data/a.jsonl")) == [
        (1, {"role": "assistant", "content": "", "reasoning_content": "Two cups.", "tool_calls": [call]}),
        (2, {"role": "assistant", "content": "Here you are.", "reasoning_content": "It is done."}),
    ]
    first, second = server.requests
    assert (first["messages"], first["tools"], first["top_p"]) == ([user], tools, 0.5)
    assert second["messages"][1]["tool_calls"] == [sent]
    assert "data/a.jsonl: 1 rows hold an answer, which is replaced by the teacher's." in project.log


def test_held_out_rows_are_scored_against_the_teachers_answers(project, server, in_process):
    scored = [{"metric": "exact_match", "max_new_tokens": 2}]
    briefly = {"adapter": {"init": "default"}, "train": {"steps": 1}}
    teach(project, server.model, questions(6), data={"validation": 2}, evaluation=scored, **briefly)
    project.build(asset="evaluation")
    (asked,) = project.path.glob(".lm_assets/results/questions/*/questions.jsonl")
    assert ["QUESTION 0" in line for line in asked.read_text().splitlines()] == [True, True]


def test_trace_and_the_card_name_the_teacher(project, server, in_process):
    result = teach(
        project, server.model, questions(4), adapter={"init": "default"}, train={"steps": 1}
    ).build()
    name = f"sage at {server.model['url']}"
    (model,) = json.loads(project.command("trace", "default", "--json"))
    assert model["teachers"] == [{"name": name, "answered": [FILE], "model": None}]
    assert model["files"][0]["trained_rows"] == [[1, 4]]
    assert f"{FILE} answered by {name}" in project.command("trace", FILE)
    assert f"are those of {name}" in (result.path / "README.md").read_text().replace("\\", "").replace(
        "`", ""
    )
    tokenizer = AutoTokenizer.from_pretrained(project.model)
    assert "QUESTION 00" in trained_text(tokenizer, project.examples()[0])[0]


@pytest.mark.parametrize(
    ("source", "recipe", "message"),
    [
        ({"answered_by": {"url": SERVER["url"]}}, {}, "answered_by.name: is required"),
        ({"answered_by": SERVER | {"url": "localhost:80"}}, {}, "answered_by.url: must be the API's address"),
        ({"answered_by": SERVER | {"api_key": "sk-1"}}, {}, "api_key: is no key here; put the API key in an"),
        ({"answered_by": SERVER | {"key_variable": "sk-1"}}, {}, "key_variable: must be the name of"),
        ({"answered_by": SERVER | {"concurency": 2}}, {}, "did you mean `concurrency`"),
        ({"answered_by": SERVER | {"concurrency": 0}}, {}, "concurrency: must be a whole number"),
        ({"answered_by": "http://127.0.0.1:1/v1?key=sk-1"}, {}, "answered_by: must be a Hub id"),
        ({"answered_by": {"recipe": "default"}}, {}, "answered_by: goes in a circle"),
        ({"answered_by": None, "answers": {"samples": 2}}, {}, "answers: needs a teacher"),
        ({"answers": {"min_reward": 0.5}}, {}, "min_reward: has no effect"),
        ({"answers": {"samples": 2, "temperature": 0}}, {}, "would all be the same"),
        ({"answers": {"samples": 2}}, {"validation": 0.1, "split_by": "row"}, "set `data.split_by: prompt`"),
        ({}, {"exclude": [{"path": FILE, "answered_by": SERVER}]}, "exclude.0.answered_by: applies only to"),
    ],
)
def test_a_wrong_recipe_is_refused(project, source, recipe, message):
    project.write(FILE, "question\nWhy?\n")
    project.recipe(data={"sources": [{"path": FILE, "answered_by": SERVER} | source], **recipe})
    said = project.command("plan", "default", status=1)
    assert message in said
    assert "sk-1" not in said


def test_a_taught_model_predicts_with_the_columns_of_its_source(project, server, in_process):
    project.write("tickets.csv", "ticket,id\nMy card is lost,1\nIt is late,2\n")
    source = {"path": "tickets.csv", "columns": {"prompt": "ticket"}, "answered_by": server.model}
    data = {"sources": [source], "validation": 0}
    project.recipe(data=data, adapter={"init": "default"}, train={"steps": 1}).build()
    said = project.command("predict", "default", "tickets.csv", "--output", "out.jsonl", "--max-tokens", "2")
    assert "Rows: 2." in said
