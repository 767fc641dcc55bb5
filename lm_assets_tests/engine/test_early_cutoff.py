"""A costly result depends on the tokens, and not on how they came about."""

import csv
import io
import json
import shutil

import dagster as dg
import pytest
from transformers import AutoTokenizer

from lm_assets import api
from lm_assets.assets.evaluation import predictions
from lm_assets.assets.model import trained
from lm_assets.backends.local import LocalBackend
from lm_assets.engine.resolve import tokenizer as recipe_tokenizer
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Train
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

SETTINGS = {"data": {"validation": 6}, "train": {"steps": 2}}
COSTLY = {"svd_checkpoint", "lora_adapter", "predictions", "evaluation"}
ROWS = ORDERS[:20]


def as_chat(row, **extra):
    turns = [{"content": row["prompt"], "role": "user"}, {"role": "assistant", "content": row["completion"]}]
    return {"messages": [turn | extra for turn in turns]}


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


SAVED_ANEW = {
    "line ends": ("a.jsonl", "".join(json.dumps(row) + "\r\n\r\n" for row in ROWS)),
    "key order": ("a.jsonl", [dict(reversed(row.items())) for row in ROWS]),
    "an unused column": ("a.jsonl", [{"id": n} | row for n, row in enumerate(ROWS)]),
    "an unused key of a message": ("a.jsonl", [as_chat(row, id=n) for n, row in enumerate(ROWS)]),
    "csv": ("z.csv", as_csv(ROWS)),
}


def with_files(project, **settings):
    for number, name in enumerate("abcd"):
        project.write(f"data/{name}.jsonl", ORDERS[number * 20 : number * 20 + 20])
    return project.recipe(**settings)


def test_a_file_saved_anew_trains_nothing_and_one_changed_target_does(project):
    sources = [{"path": "data", "weight": 1.5}]
    with_files(project, **SETTINGS | {"data": {"validation": 6, "sources": sources}})
    first, path = project.build(asset="evaluation"), project.path / "data/a.jsonl"
    for change, (name, content) in SAVED_ANEW.items():
        path.unlink()
        path = project.write(f"data/{name}", content)
        assert "it is reused if the tokens come out the same" in project.to_build()["lora_adapter"], change
        assert project.build(asset="evaluation") == first, change
        assert not COSTLY & {*project.built}, change
        assert project.to_build() == {}
    (model,) = json.loads(project.command("trace", "default", "--json"))
    assert "data/z.csv" in [file["name"] for file in model["files"]]
    assert len(json.loads(project.command("trace", "data/a.jsonl", "--json"))) == 1

    project.write("data/z.csv", as_csv([*ROWS[:-1], ROWS[-1] | {"completion": ROWS[-1]["completion"] + "!"}]))
    project.build()
    assert {"svd_checkpoint", "lora_adapter"} <= {*project.built}


def test_keys_that_change_no_token_train_nothing(project):
    settings = SETTINGS | {"adapter": {"init": "default"}}
    first = with_files(project, **settings).build()
    for data in ({"allow_bad_rows": 0.01}, {"max_length": 200}, {"max_tokens": 999}, {"limit": 20}):
        assert project.recipe(**settings | {"data": {"validation": 6} | data}).build() == first, data
        assert "training_set" in project.built


def test_a_template_edit_that_changes_no_token_reaches_the_model_without_training(project, monkeypatch):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    project.write("mine.jinja", template)
    first = project.recipe(data={"template": "mine.jinja"}, adapter={"init": "default"}).build()
    project.write("mine.jinja", edited := "{# Mine. #}" + template)
    monkeypatch.setattr(LocalBackend, "run", lambda *_: pytest.fail("A job was started."))
    second = project.build()
    assert [AutoTokenizer.from_pretrained(own.path).chat_template for own in (first, second)] == [
        template,
        edited,
    ]
    weights = [own.manifest["files"]["adapter_model.safetensors"] for own in (first, second)]
    assert weights[0] == weights[1]
    project.command("gc", "--delete")
    assert (project.build(), project.built, project.to_build()) == (second, [], {})


def test_a_library_upgrade_tokenizes_again_and_trains_only_if_the_tokens_differ(project, monkeypatch):
    first = project.recipe(adapter={"init": "default"}).build()
    monkeypatch.setattr(recipe_tokenizer, "_library_versions", lambda: ["newer"])
    planned = project.to_build()
    assert planned["packed_shards[bundled:orders.jsonl]"] == "a library that it uses was upgraded"
    assert (project.build(), project.built) == (first, sorted(planned))

    monkeypatch.setattr(recipe_tokenizer, "_library_versions", lambda: ["newest"])
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: tiny.tokenizer(adds_bos=True))
    assert project.build() != first


def test_a_raised_version_uses_no_older_result_baseline_or_cached_answer(project, monkeypatch):
    project.recipe(adapter={"init": "default"}, train={"steps": 1}).build(asset="evaluation")
    monkeypatch.setattr(trained.LoraAdapter, "version", 99)
    monkeypatch.setattr(predictions.Predictions, "version", 99)
    assert "lm_assets builds it differently now" in project.to_build()["lora_adapter"]
    project.build(asset="evaluation")
    assert len(list(project.path.glob(".lm_assets/baselines/*"))) == 2
    manifests = project.path.glob(".lm_assets/results/predictions/*/manifest.json")
    assert [json.loads(path.read_text())["metrics"]["computed"] for path in manifests] == [16] * 4


def test_a_changed_default_changes_the_key(monkeypatch):
    assert settings_of("train", Train(), ["warmup"]) == {}
    monkeypatch.setattr(Train.__dataclass_fields__["warmup"], "default", 0.1)
    assert settings_of("train", Train(warmup=0.1), ["warmup"]) == {"train.warmup": 0.1}


def test_an_edit_to_a_tokenizers_own_code_tokenizes_again(project, tmp_path):
    model = shutil.copytree(project.model, tmp_path / "model")
    (model / "tokenization_own.py").write_text("LOWER = False\n")
    project.recipe(model={"name": str(model), "trust_remote_code": True}).build(asset="training_set")
    (model / "tokenization_own.py").write_text("LOWER = True\n")
    assert project.to_build()["packed_shards[bundled:orders.jsonl]"] == "the tokenizer's code changed"


def test_plan_says_why_a_cluster_changes_the_precision(project, monkeypatch):
    monkeypatch.setattr("lm_assets.backends.backend.resolve_precision", lambda *_: "fp32")
    project.recipe(adapter={"init": "default"}, train={"precision": "auto", "steps": 1}).build()
    project.write("lm_assets.yaml", "store: memory://store\nray: {address: auto}")
    assert (
        '"fp32" to "bf16", which is what `auto` is on the GPUs of a cluster'
        in project.to_build()["lora_adapter"]
    )


def test_dagster_learns_that_the_model_has_stayed_fresh(project):
    with_files(project, **SETTINGS)
    job = api.definitions(project.path).resolve_implicit_global_asset_job_def()
    with dg.instance_for_test() as instance:

        def tags(asset):
            return instance.get_latest_materialization_event(dg.AssetKey(asset)).asset_materialization.tags

        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("lora_adapter")])
        before = tags("lora_adapter")
        project.write("data/a.jsonl", SAVED_ANEW["line ends"][1])
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("training_set")])
        after, key = tags("lora_adapter"), "dagster/input_data_version/training_set"
        assert after["dagster/data_version"] == before["dagster/data_version"]
        assert before[key] != after[key] == tags("training_set")["dagster/data_version"]
