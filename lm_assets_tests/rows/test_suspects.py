"""`suspects`, and the key that leaves rows out."""

import json
import shutil

import numpy as np
import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets.reports.suspects import excess_losses, ranked_rows
from lm_assets_tests.project import ORDERS, Project, run_here
from lm_assets_tests.training.test_loop import PLAIN
from lm_assets_tests.training.test_preferences import PAIRS, preferring

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

LABELS = {"tea": "leaf", "latte": "bean"}
FLIPPED = {7: "leaf", 30: "bean", 51: "leaf"}
ROWS = [
    {"prompt": f"Order {row}: {drink}", "completion": FLIPPED.get(row, LABELS[drink])}
    for row, drink in enumerate(["latte", "tea"] * 32, 1)
]


def lines(project, *arguments):
    return [json.loads(line) for line in project.command(*arguments, "--json").splitlines()]


def ranked(project, **build):
    return ranked_rows(project.graph().store, project.build(**build), None)


@pytest.fixture(scope="module")
def flipped(tmp_path_factory, llama):
    """A tagged model, whose recipe and data are gone."""
    project = Project(tmp_path_factory.mktemp("flipped") / "project", llama)
    project.write("data/b.jsonl", ROWS[:40])
    project.write("data/a.jsonl", ROWS[40:])
    train = {"steps": None, "epochs": 5, "batch_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.recipe(adapter=PLAIN, output={"labels": True}, train=train).build()
    project.command("tag", "default", "kept")
    shutil.rmtree(project.path / "data")
    (project.path / "recipes/default.yaml").unlink()
    return project


def test_flipped_rows_lead_with_the_right_answer(flipped, monkeypatch):
    found = lines(flipped, "suspects", "kept")
    assert {(line["source"], line["row"], line["reference"], line["answer"]) for line in found[:3]} == {
        ("data/b.jsonl", 7, "leaf", "bean"),
        ("data/b.jsonl", 30, "bean", "leaf"),
        ("data/a.jsonl", 11, "leaf", "bean"),
    }
    assert sorted(line["question"] for line in found) == sorted(row["prompt"] for row in ROWS)
    assert [line["score"] for line in found] == sorted((line["score"] for line in found), reverse=True)
    assert [line["answer"] is not None for line in found] == [True] * 20 + [False] * 44

    monkeypatch.setattr("lm_assets.serving.chat_model.ChatModel", None)  # The answers are in the store.
    assert lines(flipped, "suspects", "kept", "--limit", "3") == found[:3]
    assert f"row {found[0]['row']} ({found[0]['id']})" in flipped.command("suspects", "kept")


def test_a_high_loss_counts_for_little_while_every_loss_is_high():
    losses = np.maximum(np.linspace(40, -360, 1000), 0.1)
    losses[[20, 900]] += 8, 5
    assert np.argsort(-excess_losses(np.arange(1000), losses, 1000))[0] == 900


def test_each_row_is_listed_once_whatever_examples_it_makes(project):
    project.write("data/chats.jsonl", ORDERS[:5])
    project.write("data/texts.jsonl", [{"text": "Rain is due. " * count} for count in (1, 40, 9)])
    sources = [{"path": "data/chats.jsonl", "weight": 2}, "data/texts.jsonl"]
    project.recipe(adapter=PLAIN, data={"sources": sources, "max_length": 128}, train={"steps": 2})
    expected = [(example["source"], example["row"]) for example in project.examples()]
    assert sorted((line["source"], line["row"]) for line in ranked(project)) == expected


def test_rows_keep_up_with_an_edit_that_changes_no_token(project):
    project.write("data/a.jsonl", ORDERS[:4])
    before = ranked(project.recipe(adapter=PLAIN, train={"steps": 2}))
    (project.path / "data/a.jsonl").rename(project.path / "data/b.jsonl")
    assert ranked(project) == [line | {"source": "data/b.jsonl"} for line in before]


def test_a_pair_shows_both_answers(project):
    line = ranked(preferring(project, "dpo"))[0]
    pair = PAIRS[line["row"] - 1]
    assert [line[key] for key in ("question", "reference", "rejected")] == [*pair.values()]


def test_a_model_without_the_losses_says_what_to_do(project, monkeypatch):
    monkeypatch.setattr("lm_assets.training.loop.Loop.save_row_losses", lambda *_: None)
    project.recipe(adapter=PLAIN, train={"steps": 1}).build()
    assert "before runs kept each row's loss" in project.command("suspects", status=1)


def test_leave_out_removes_its_rows_and_keeps_the_validation_split(project):
    project.write("data/a.jsonl", ORDERS[:12])
    settings = {"adapter": PLAIN, "train": {"steps": 1}}
    first = ranked(project.recipe(data={"validation": 4}, **settings))[:3]
    before, stray = project.examples(), "row-" + "0" * 16
    project.recipe(data={"validation": 4, "leave_out": [*(line["id"] for line in first), stray]}, **settings)
    gone = {line["row"] for line in first}
    assert project.examples() == [example for example in before if example["row"] not in gone]
    assert {entry["row"] for entry in project.removed()} == gone
    assert any(f"no effect: {stray}" in line for line in project.log)
    with pytest.raises(UserError, match=r"data.leave_out: `a.jsonl:3` is no row's id"):
        project.recipe(data={"leave_out": ["a.jsonl:3"]}).graph()
