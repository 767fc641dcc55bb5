"""Token F1, ROUGE-L and the user's own function."""

import json
import re
import statistics
import unicodedata
from itertools import pairwise

import pytest
from rouge_score.rouge_scorer import RougeScorer

from lm_assets.data.dataset.index import Prompt
from lm_assets.errors import UserError
from lm_assets.evaluation.intervals import mean
from lm_assets.evaluation.overlap import rouge_l, token_f1
from lm_assets.evaluation.rewards import Reward
from lm_assets_tests.project import ORDERS, json_lines

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

QUICK = {"adapter": {"init": "default"}, "train": {"steps": 2}}
ORACLE = RougeScorer(["rouge1", "rougeL"])


def computed(project):
    manifests = project.path.glob(".lm_assets/results/predictions/*/manifest.json")
    return sum(json.loads(path.read_text())["metrics"]["computed"] for path in manifests)


def test_english_scores_are_those_of_rouge_score():
    texts = ["", *(" ".join(order.values()) for order in ORDERS[:60])]
    for answer, reference in pairwise(texts):
        expected = ORACLE.score(reference, answer)
        assert token_f1(answer, reference) == pytest.approx(expected["rouge1"].fmeasure)
        assert rouge_l(answer, reference) == pytest.approx(expected["rougeL"].fmeasure)


@pytest.mark.parametrize(
    ("answer", "reference", "f1", "in_order"),
    [
        ("Мир, привет!", "привет мир", 1, 1 / 2),
        ("我喜欢猫。", "我喜欢狗", 3 / 4, 3 / 4),
        ("GPUを使う", "gpu を買う", 3 / 4, 3 / 4),
        ("किताब अच्छी है।", "कातिब अच्छी है", 2 / 3, 2 / 3),
        ("مرحبا، عالم", "مرحبا يا عالم", 4 / 5, 4 / 5),
        ("ไปมา", "ไปดู", 1 / 2, 1 / 2),
        (unicodedata.normalize("NFD", "Café STRASSE"), "café Straße", 1, 1),
        ("schön", "schon", 0, 0),
        ("Yes 👍", "yes👎", 1 / 2, 1 / 2),
        ("?", "?", 1, 1),
        ("?", "!", 0, 0),
    ],
)
def test_other_scripts_are_scored_as_by_hand(answer, reference, f1, in_order):
    assert (token_f1(answer, reference), rouge_l(answer, reference)) == pytest.approx((f1, in_order))


def test_they_are_rewards(tmp_path):
    prompt = Prompt([], [], "one two three four", {}, "a.csv", 1)
    assert [Reward.named(tmp_path, name)(prompt, "two one") for name in ("f1", "rouge_l")] == [2 / 3, 1 / 3]


def test_interval_of_a_mean():
    reach = 1.96 * statistics.stdev(values := [0.0, 0.1, 0.8]) / 3**0.5
    assert [*mean(values, False).values()] == pytest.approx([0.3, 0.3 - reach, 0.3 + reach], abs=1e-4)
    assert mean(values, True)["low"] == 0
    assert mean([1.0] * 5, True)["low"] < 0.6


def test_another_metric_or_function_scores_the_same_answers(project):
    project.write("data/a.jsonl", [order | {"id": n} for n, order in enumerate(ORDERS[:20], 1)])

    def scored(metric, room=6, **more):
        entry = {"metric": metric, "max_new_tokens": room, **more}
        project.recipe(**QUICK, data={"validation": 4}, evaluation=entry)
        result = project.build(asset="evaluation")
        (scores,) = (own["scores"] for own in result.metrics["results"].values())
        return scores, json_lines(result.path / "validation.jsonl")

    for metric, rule in (("F1", token_f1), ("rouge_l", rouge_l)):
        scores, rows = scored(metric)
        assert [row["reference"] for row in rows] == [ORDERS[row["row"] - 1]["completion"] for row in rows]
        expected = statistics.mean(rule(row["trained"]["text"], row["reference"]) for row in rows)
        assert scores[metric.lower()]["trained"]["value"] == pytest.approx(expected)
    assert project.built == ["evaluation"]

    code = "def own(messages, answer, row):\n    assert messages[-1]['content'] == row['prompt']\n    return "
    project.write("Scores.py", code + "row['id'] + len(answer)")
    scores, rows = scored("Scores.py:own")
    assert scores["own"]["trained"]["value"] == statistics.mean(
        r["row"] + len(r["trained"]["text"]) for r in rows
    )
    project.write("Scores.py", code + "-row['id']")
    assert scored("Scores.py:own")[0]["own"]["base"]["value"] == -statistics.mean(row["row"] for row in rows)
    assert project.built == ["evaluation"]
    shorter = scored("exact_match", room=3)[1]
    assert all(a["base"]["text"] != b["base"]["text"] for a, b in zip(shorter, rows, strict=True))
    assert computed(project) == 2 * 4

    scored("Scores.py:own", at_least=5, no_worse_than_base=True)
    with pytest.raises(UserError, match=r"held back.*\(validation: own is -[\d.]+, and must be at least 5 "):
        project.build(asset="merged_model")


def test_function_needs_no_reference_and_its_fault_names_the_row(project):
    project.write("asked.csv", "ticket,limit\nA tea?,3\nTwo teas?,x\n")
    project.write(
        "scores.py", "def short(messages, answer, row):\n    return len(answer) / int(row['limit'])"
    )
    source = {"path": "asked.csv", "columns": {"prompt": "ticket"}}
    project.recipe(**QUICK, evaluation={"source": source, "metric": "scores.py:short", "max_new_tokens": 2})
    with pytest.raises(UserError, match=r"asked.csv, row 2: the metric `scores.py:short` fails.*ValueError"):
        project.build(asset="evaluation")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"metric": "rouge-l"}, "did you mean `rouge_l`"),
        ({"metric": "scores.py"}, "or `file.py:function`"),
        ({"metric": "scores.py:"}, "must name both a file and a function"),
        ({"metric": "none.py:close"}, "evaluation.metric: `none.py` cannot be read"),
        ({"metric": "scores.py:near"}, "has no function `near`; it has close"),
        ({"metric": "f1", "at_least": 60}, "write it as 0.6 or 60%"),
    ],
)
def test_faults_are_found_before_training(project, entry, message):
    project.write("scores.py", "def close(messages, answer, row): ...")
    with pytest.raises(UserError, match=re.escape(message)):
        project.recipe(evaluation=entry).build(asset="evaluation")
    assert not (project.path / ".lm_assets/runs").exists()
