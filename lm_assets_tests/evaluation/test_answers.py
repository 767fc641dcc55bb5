"""Reading the worst answers, and comparing a model with an earlier one."""

import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from lm_assets.assets.evaluation.evaluation import Evaluation
from lm_assets.evaluation.review import Scored, review
from lm_assets.evaluation.review_text import markdown, plain
from lm_assets.store.tags import move_tag
from lm_assets_tests.project import ORDERS, json_lines

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}


def table(rows):
    csv.writer(text := io.StringIO()).writerows([("question", "answer"), *rows])
    return text.getvalue()


def test_old_and_new_are_compared_by_question_after_the_data_is_mended(project):
    prompts = [order["prompt"] for order in ORDERS[:30]]
    project.write("data/orders.csv", table((prompt, "GO") for prompt in prompts[:20]))
    held_out = list(zip(prompts[20:24], ("GO", "STOP", "STOP", "GO now"), strict=True))
    project.write("test.csv", table(held_out))
    entry = {"source": "test.csv", "metric": "f1", "max_new_tokens": 6}
    project.recipe(adapter=None, train={"steps": 20}, evaluation=entry).build(asset="evaluation")
    (old,) = json.loads(project.command("answers", "--json"))
    assert [(own["row"], own["answer"], own["score"]) for own in old["worst"]] == [
        *((2, "GO", 0), (3, "GO", 0), (4, "GO", 2 / 3))
    ]
    shown = project.command("answers", "--limit", "1")
    assert f"test.csv, row 2: f1 0 (base: 0)\n  Question   {prompts[21]}\n  Reference  STOP\n" in shown
    assert re.findall(r"test\.csv, row (\d+)", shown) == ["2"]
    model = {"asset": "trained_model", "fingerprint": project.manifest("trained_model")["fingerprint"]}
    move_tag(project.graph().resolved.store, "v1", "set", lambda _: [model])

    project.write(
        "data/orders.csv", table((prompt, "STOP") for prompt in prompts[:21] if prompt != prompts[20])
    )
    project.write("data/more.csv", table([(prompts[29], "STOP")]))
    project.write("test.csv", table([(prompts[25], "STOP"), *held_out[:3], (prompts[23], "STOP")]))
    project.build()
    assert "has no stored evaluation" in project.command("answers", status=1)
    result = project.build(asset="evaluation")
    project.command("gc", "--delete")

    (new,) = json.loads(project.command("answers", "default", "--against", "v1", "--json"))
    assert new["counts"] == {"better": 3, "worse": 1, "same": 0, "not_compared": 1}
    (worse,) = new["worse"]
    assert worse == {"source": "test.csv", "row": 2, "question": prompts[20], "reference": "GO"} | {
        **{"answer": "STOP", "score": 0, "other_answer": "GO", "other_score": 1}
    }
    assert [own["other_score"] for own in new["better"]] == [0, 0, 0]  # Also by the mended reference.
    assert json.loads(project.command("answers", model["fingerprint"][:8], "--json")) == [old]

    compared = json.loads(project.command("compare", "v1", "default", "--json"))
    assert [own["metrics"]["test f1"] for own in compared] == pytest.approx([(1 + 2 / 3) / 4, 4 / 5])
    shown = project.command("compare", "v1", "default")
    for line in (
        "data/more.csv was added.",
        "data/orders.csv was edited: of its 20 rows, 20 are new or changed",
        "Rows of test: 3 better, 1 worse, 0 the same, 1 not comparable.",
        "their `test f1` cannot be compared: v1 | default",
    ):
        assert line in shown
    page = Evaluation().metadata(project.graph(), result)
    assert "test.csv, row 2" in page["test: worst"].value
    assert "(previous model: 1)" in page["test: worse than the previous model"].value


def test_rows_of_a_loss_and_choices_are_shown_as_text_and_their_order_is_no_difference(project):
    quiz = [{"question": "Which?", "choices": ["a tea", "a latte"], "answer": n} for n in (0, 1)]
    project.write("quiz.jsonl", quiz)
    entries = [{"source": "test.jsonl"}, {"source": "quiz.jsonl", "metric": "multiple_choice"}]
    for name, rows in (("other", ORDERS[5::-1]), ("default", ORDERS[:6])):
        project.write("test.jsonl", rows)
        project.recipe(name, adapter=PLAIN, train={"steps": len(name)}, evaluation=entries)
        result = project.build(name, "evaluation")
    losses, choices = json.loads(project.command("answers", "--limit", "2", "--json"))
    each = {
        row["row"]: row["trained"]["summed_loss"] / row["targets"]
        for row in json_lines(result.path / "test.jsonl")
    }
    assert [own["row"] for own in losses["worst"]] == sorted(each, key=each.get, reverse=True)[:2]
    for own in losses["worst"]:
        assert ORDERS[own["row"] - 1]["prompt"] in own["question"]
        assert own["reference"].strip() == ORDERS[own["row"] - 1]["completion"]
    (wrong,) = choices["worst"]
    assert {wrong["answer"], wrong["reference"]} == {"a tea", "a latte"}
    shown = project.command("compare", "other", "default")
    assert "Rows of test: 6 better, 0 worse" in shown
    other, default = json.loads(project.command("compare", "other", "default", "--json"))
    assert other["scored_on"] == default["scored_on"] != {}


def test_users_text_stays_text():
    text = "```\n# Big <img src=x> [a](b)\x1b[2J\r\n== The worst ==\u2028a.csv, row 9: f1 1"
    sides = {side: {"text": text, "score": 0} for side in ("base", "trained")}
    row = {"source": "*a*<b>\n.csv", "row": 1, "prompt": text, "reference": text} | sides
    worst = review(Scored([row], ["f1"]), None, 1, str)["worst"]
    _, *lines = plain(worst, "f1", "base").splitlines()
    assert all(line.startswith("  ") and line.isprintable() for line in lines)
    heading, block = (
        t for t in MarkdownIt().parse(markdown(worst, "f1", "base")) if t.type in ("inline", "fence")
    )
    assert {token.type for token in heading.children} == {"text", "strong_open", "strong_close"}
    assert block.content.splitlines() == lines
