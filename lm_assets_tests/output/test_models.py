"""A model that has an `output`, from training to its scores and predictions."""

import json
import math

import jsonschema
import pytest
import torch
from peft import PeftModel
from sklearn import metrics
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.backends.local import LocalBackend
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.readers.finding import SAMPLES
from lm_assets_tests.project import Project, json_lines, run_here

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

HEADER, *LINES = (SAMPLES / "support.csv").read_text().splitlines()
LABELS = sorted({line.rpartition(",")[2] for line in LINES})
QUICK = {"adapter": {"init": "default"}, "train": {"steps": 30, "batch_size": 8, "learning_rate": 0.01}}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, llama):
    project = Project(tmp_path_factory.mktemp("labels") / "project", llama)
    project.write("data/train.csv", "\n".join([HEADER, *LINES[:200]]))
    project.write("test.csv", "\n".join([HEADER, *LINES[200:260], "Hm.,never seen", "Ha!,REFUND"]))
    project.settings = QUICK | {"data": {"validation": 40}, "evaluation": [{"source": "test.csv"}]}
    project.recipe(output={"labels": True}, **project.settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.trained, project.scored = project.build(), project.build(asset="evaluation")
    return project


def test_every_answer_is_a_label_and_the_figures_are_scikit_learns(labelled):
    rows, result = json_lines(labelled.scored.path / "test.jsonl"), labelled.scored.metrics["results"]["test"]
    truth = [row["reference"] for row in rows]
    assert truth[-2:] == ["never seen", "refund"]
    for side in ("base", "trained"):
        given = [row[side]["answer"] for row in rows]
        assert set(given) <= set(LABELS)
        assert result["scores"]["accuracy"][side]["value"] == pytest.approx(
            metrics.accuracy_score(truth, given)
        )
        macro_f1 = metrics.f1_score(truth, given, average="macro")
        assert result["scores"]["macro_f1"][side]["value"] == pytest.approx(macro_f1)
    report = metrics.classification_report(truth, given, output_dict=True, zero_division=0)
    for label in set(truth):
        assert list(result["labels"][label].values()) == pytest.approx(list(report[label].values()))
    matrix = metrics.confusion_matrix(truth, given, labels=(names := sorted({*truth, *given})))
    for pair in result["confusions"]:
        assert matrix[names.index(pair["reference"]), names.index(pair["answer"])] == pair["rows"]
    assert result["confusions"][0]["rows"] == (matrix * (1 - torch.eye(len(names)).numpy())).max()
    assert next(iter(result["scores"])) == "accuracy" and "calibration_error" in result["scores"]


def test_predict_and_chat_give_the_evaluations_labels_and_confidences(labelled):
    labelled.command("predict", "default", "test.csv", "--output", "out.jsonl")
    labelled.command("predict", "default", "test.csv", "--output", "out.jsonl")
    predicted = json_lines(labelled.path / "out.jsonl")
    scored = [row["trained"] for row in json_lines(labelled.scored.path / "test.jsonl")]
    assert [row["prediction"] for row in predicted] == [row["answer"] for row in scored]
    assert [row["confidence"] for row in predicted] == pytest.approx(
        [r["confidence"] for r in scored], abs=1e-3
    )
    assert labelled.command("chat", "--prompt", "Hm.").strip() == predicted[-2]["prediction"]
    assert OutputSpec.read(labelled.trained.path).calibration.rows == 40


def test_a_rows_own_confidence_is_kept(labelled):
    labelled.write("own.jsonl", [{"text": "Hm.", "confidence": "mine"}])
    for _ in range(2):
        labelled.command("predict", "default", "own.jsonl", "--output", "own_out.jsonl")
    (row,) = json_lines(labelled.path / "own_out.jsonl")
    assert row["confidence"] == "mine" and 0 < row["prediction_confidence"] < 1


def test_without_validation_the_confidence_is_pefts_probability_among_the_labels(project):
    project.write("data/rows.csv", "text,label\nyes please,7\nno thanks,Q\n")
    model = project.recipe(output={"labels": True}, **QUICK | {"train": {"steps": 2}}).build()
    project.write("new.txt", "perhaps\n")
    project.command("predict", "default", "new.txt", "--output", "out.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(project.model), model.path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "perhaps"}], add_generation_prompt=True)
    logits = plain(torch.tensor([ids["input_ids"]])).logits[
        0, -1, tokenizer.convert_tokens_to_ids(["7", "Q"])
    ]
    (row,) = json_lines(project.path / "out.jsonl")
    assert row["prediction"] == "7Q"[logits.argmax()]
    assert row["confidence"] == pytest.approx(logits.softmax(0).max().item(), abs=1e-3)


def test_changing_or_removing_the_output_trains_nothing(labelled):
    weights = (labelled.trained.path / "adapter_model.safetensors").read_bytes()
    columns = {"sources": [{"path": "data", "columns": {"prompt": "text", "completion": "label"}}]}
    labelled.recipe("plain", **labelled.settings | {"data": columns | {"validation": 40}})
    labelled.recipe("listed", output={"labels": [*LABELS, "other"]}, **labelled.settings)
    labelled.build("listed", "training_set")
    assert labelled.command("plan", "listed").endswith("so nothing is trained\n")
    labelled.log.clear()
    plain, listed = labelled.build("plain"), labelled.build("listed")
    assert not any("step 1 of" in str(line) for line in labelled.log)
    assert {(own.path / "adapter_model.safetensors").read_bytes() for own in (plain, listed)} == {weights}
    assert OutputSpec.read(plain.path) is None
    ours, theirs = OutputSpec.read(listed.path), OutputSpec.read(labelled.trained.path)
    assert ours.labels[-1] == "other" and ours.calibration.rows == theirs.calibration.rows
    assert labelled.build().fingerprint == labelled.trained.fingerprint


def test_compare_gives_the_paired_interval(labelled):
    labelled.recipe("brief", output={"labels": True}, **labelled.settings | {"train": {"steps": 1}})
    files = [labelled.build("brief", "evaluation").path, labelled.scored.path]
    old, new = ([row["trained"]["right"] for row in json_lines(path / "test.jsonl")] for path in files)
    gains = torch.tensor(new).double() - torch.tensor(old).double()
    margin = 1.959964 * gains.std().item() / math.sqrt(len(gains))
    change = json.loads(labelled.command("compare", "brief", "default", "--json"))[1]["differences"]["test"]
    assert [change[key] for key in ("low", "value", "high")] == pytest.approx(
        [gains.mean().item() + sign * margin for sign in (-1, 0, 1)]
    )
    assert "62 paired rows (95% interval" in labelled.command("compare", "brief", "default")


def test_a_schema_holds_the_evaluation_and_predict_and_the_option_holds_any_model(project, labelled):
    schema = json.loads((SAMPLES / "order.schema.json").read_text())
    project.write("schema.json", json.dumps(schema))
    project.write("data/rows.jsonl", json_lines(SAMPLES / "order_objects.jsonl")[:24])
    project.recipe(
        output={"schema": "schema.json"}, data={"validation": 6}, **QUICK | {"train": {"steps": 2}}
    )
    scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
    assert list(scores) == ["accuracy", "valid", *(f"field {name}" for name in sorted(schema["properties"]))]
    assert scores["valid"]["base"]["value"] == scores["valid"]["trained"]["value"] == 1
    project.command("predict", "default", "data/rows.jsonl", "--output", out := str(project.path / "a.jsonl"))
    options = "--schema", str(project.path / "schema.json"), "--output", str(project.path / "b.jsonl")
    labelled.command("predict", "default", str(project.path / "data/rows.jsonl"), *options)
    for row in json_lines(project.path / "a.jsonl") + json_lines(project.path / "b.jsonl"):
        jsonschema.validate(json.loads(row["prediction"]), schema)
        assert "confidence" not in row
    refusal = project.command(
        "predict", "default", "data/rows.jsonl", *options[:2], "--output", out, status=1
    )
    assert "another schema" in refusal


def test_a_row_that_offers_no_tools_is_not_held_to_its_references(project):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "secret", "arguments": {}}}],
    }
    project.write("test.jsonl", [{"messages": [{"role": "user", "content": "Q"}, call]}])
    entry = {"source": "test.jsonl", "max_new_tokens": 40}
    project.recipe(output={"tool_calls": True}, evaluation=[entry], **QUICK | {"train": {"steps": 1}})
    (held,) = json_lines(project.build(asset="evaluation").path / "test.jsonl")
    project.recipe(evaluation=[entry | {"metric": "tool_calls"}], **QUICK | {"train": {"steps": 1}})
    (free,) = json_lines(project.build(asset="evaluation").path / "test.jsonl")
    assert held["base"] == free["base"] and not held["base"]["right"]
