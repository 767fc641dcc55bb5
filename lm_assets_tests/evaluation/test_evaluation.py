import json
import math
import re
from contextlib import chdir

import dagster as dg
import pytest
import torch

from lm_assets import api
from lm_assets.defs.launch import launch
from lm_assets.errors import UserError
from lm_assets.evaluation import scores
from lm_assets_tests.project import ORDERS, json_lines

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}
TASK = """
task: tickets
dataset_path: json
dataset_kwargs: {data_files: {test: choices.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


def value(result, name, score, side="trained"):
    return result.metrics["results"][name]["scores"][score][side]["value"]


def test_default_is_the_validation_loss_and_the_base_is_scored_once_for_all_recipes(project):
    result = project.recipe(adapter=PLAIN).build(asset="evaluation")
    trained = project.manifest("lora_adapter")["metrics"]
    assert value(result, "validation", "loss") == pytest.approx(trained["val_loss"], abs=1e-5)
    assert value(result, "validation", "loss", "base") == pytest.approx(trained["base_val_loss"], abs=1e-5)
    assert value(result, "validation", "perplexity") == pytest.approx(math.exp(trained["val_loss"]), rel=1e-4)
    change = result.metrics["results"]["validation"]["scores"]["loss"]["change"]
    assert change["low"] < change["value"] < change["high"] < 0
    assert len(json_lines(result.path / "validation.jsonl")) == 16

    project.recipe("full", adapter=None).build("full", "evaluation")
    assert project.built == ["full/evaluation", "full/predictions", "full/trained_model"]
    assert {path.name for path in project.path.glob("outputs/full/*")} == {
        *("base_weights", "training_set", "trained_model", "evaluation")
    }


def test_loss_on_a_long_text_scores_every_window(project):
    project.write("long.txt", text := " ".join(row["prompt"] for row in ORDERS[:12]))
    project.recipe(adapter=PLAIN, data={"max_length": 64}, evaluation={"source": "long.txt"})
    result = project.build(asset="evaluation")
    model, tokenizer = api.load_model(project=project.path)
    windows = torch.tensor([[*tokenizer.encode(text), 0]]).split(64, 1)
    assert len(windows) > 2
    total = sum(model(input_ids=w, labels=w).loss.item() * (w.numel() - 1) for w in windows if w.numel() > 1)
    assert value(result, "long", "loss") == pytest.approx(
        total / sum(w.numel() - 1 for w in windows), abs=1e-5
    )


def test_batched_answers_equal_single_ones_and_are_cached_by_example(project):
    rows = [{"prompt": order["prompt"], "completion": "GO"} for order in ORDERS[:40]]
    project.write("data/a.jsonl", rows[:20])
    project.write("test.jsonl", asked := [*rows[20:38], rows[38] | {"completion": "STOP"}])
    entry = {"source": "test.jsonl", "metric": "exact_match", "max_new_tokens": 6}
    result = project.recipe(adapter=None, train={"steps": 20}, evaluation=[entry]).build(asset="evaluation")
    assert (value(result, "test", "accuracy", "base"), value(result, "test", "accuracy")) == (0, 18 / 19)

    from transformers import AutoModelForCausalLM

    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(project.model),
        api.load_model(project=project.path)[1],
    )

    def assert_as_alone(result, limit):
        for row, kept in zip(asked, json_lines(result.path / "test.jsonl"), strict=False):
            turn = [{"role": "user", "content": row["prompt"]}]
            inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            alone = base.generate(**inputs, max_new_tokens=limit, do_sample=False)
            written = tokenizer.decode(alone[0, inputs["input_ids"].shape[1] :])
            assert kept["base"]["text"] == written.removesuffix("</s>")
            assert kept["base"]["cut_off"] != written.endswith("</s>")

    assert_as_alone(result, 6)
    project.write("test.jsonl", [*asked, rows[39]])
    project.build(asset="evaluation")
    manifests = project.path.glob(".lm_assets/results/predictions/*/manifest.json")
    assert sorted(json.loads(path.read_text())["metrics"]["computed"] for path in manifests) == [1, 1, 19, 19]
    project.recipe(adapter=None, train={"steps": 20}, evaluation=[entry | {"max_new_tokens": 9}])
    assert_as_alone(project.build(asset="evaluation"), 9)


@pytest.mark.slow
def test_multiple_choice_matches_lm_evaluation_harness(project, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [
        {
            "question": ORDERS[n]["prompt"],
            "choices": [o["completion"] for o in ORDERS[n - n % 3 :][:3]],
            "answer": n % 3,
        }
        for n in range(30)
    ]
    project.write("choices.jsonl", rows)
    project.write("tickets.yaml", TASK)
    entries = [{"source": "choices.jsonl", "metric": "multiple_choice"}, {"task": "tickets.yaml"}]
    with chdir(project.path):
        result = project.recipe(adapter=PLAIN, evaluation=entries).build(asset="evaluation")
    for side in ("base", "trained"):
        for ours, theirs in (("accuracy", "acc"), ("accuracy_per_character", "acc_norm")):
            assert 0 < value(result, "choices", ours, side) == value(result, "tickets", theirs, side) < 1
        pairs = zip(
            *(json_lines(result.path / f"{n}.jsonl") for n in ("choices", f"tickets.{side}")), strict=True
        )
        for ours, theirs in pairs:
            expected = [likelihood for likelihood, _ in theirs["filtered_resps"]]
            assert ours[side]["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
    sampled = []
    for limit in (5, 9):
        with chdir(project.path):
            project.recipe(adapter=PLAIN, evaluation={"task": "tickets.yaml", "limit": limit})
            result = project.build(asset="evaluation")
        sampled.append({row["doc"]["question"] for row in json_lines(result.path / "tickets.base.jsonl")})
        assert result.metrics["results"]["tickets"]["examples"] == len(sampled[-1]) == limit
    assert sampled[0] < sampled[1] != {row["question"] for row in rows[:9]}
    before = project.graph().node("evaluation").inputs["predictions"]["tickets"]
    project.write("choices.jsonl", rows[1:])
    assert project.graph().node("evaluation").inputs["predictions"]["tickets"] != before


def test_missed_threshold_fails_its_check_and_nothing_is_exported(project, capfd):
    project.recipe(adapter=PLAIN, evaluation=[{"at_most": 0.5, "no_worse_than_base": True}])
    for asset in ("merged_model", "serving_adapter"):
        with pytest.raises(UserError, match=r"held back.*loss is [\d.]+, and must be at most 0.5\)"):
            project.build(asset=asset)
    capfd.readouterr()
    with dg.DagsterInstance.ephemeral() as instance:
        assert not launch(instance, project.path, {"default": "evaluation"}, {})
    out, err = capfd.readouterr()
    assert re.fullmatch(r"validation: loss is [\d.]+, and must be at most 0.5\.\n", err)
    assert "Base" in out
    assert not list(project.path.glob(".lm_assets/results/merged_model/*"))

    project.recipe(adapter=PLAIN, evaluation=[{"at_most": 50, "no_worse_than_base": True}])
    card = (project.build(asset="merged_model").path / "README.md").read_text()
    assert project.built == ["merged_model"]
    assert "| validation | 16 | loss |" in card


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"metric": "gsm8k"}, "bundled:orders.jsonl, row"),
        ({"source": "nowhere.csv"}, "`nowhere.csv` matches no data file"),
        (
            {"source": "bundled:orders.jsonl", "metric": "multiple_choice"},
            "row 1: has fewer than two choices",
        ),
        ({"cue": "So"}, "evaluation.0.cue: has no effect"),
        ({"metric": "math", "at_least": 60}, "write it as 0.6 or 60%"),
        ({"metric": "math", "prompt": "Solve it."}, "lacks `{question}`"),
        ([{}, {"limit": 2}], "two entries are called `validation`"),
    ],
)
def test_faults_are_found_before_training(project, entry, message):
    with pytest.raises(UserError, match=re.escape(message)):
        project.recipe(evaluation=entry).build(asset="evaluation")
    assert not (project.path / ".lm_assets/runs").exists()


def test_math_is_scored_again_by_a_new_math_verify_without_new_answers(project, monkeypatch):
    project.write("sums.jsonl", [{"problem": "Halve 1.", "solution": r"It is $\boxed{\frac12}$."}])
    entry = {"source": "sums.jsonl", "metric": "math", "max_new_tokens": 3}
    result = project.recipe(adapter=PLAIN, train={"steps": 1}, evaluation=entry).build(asset="evaluation")
    (row,) = json_lines(result.path / "sums.jsonl")
    assert scores.score_prediction("math", row, {"text": r"So $\boxed{2^{-1}}$"})["right"]
    monkeypatch.setattr("lm_assets.assets.evaluation.evaluation.version", lambda _: "99")
    project.build(asset="evaluation")
    assert project.built == ["evaluation"]
