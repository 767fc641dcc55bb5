import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lm_assets.assets.data import raw_corpus
from lm_assets.engine.builder import Builder
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

pytestmark = pytest.mark.usefixtures("in_process")
DOWNSTREAM = ["lora_adapter", "svd_checkpoint", "training_set"]


@pytest.fixture
def built(project):
    for number, name in enumerate("abc"):
        project.write(f"data/{name}.jsonl", ORDERS[number * 10 : number * 10 + 10])
    project.recipe().build()
    return project


def rebuilds(project):
    """What the plan gave as reasons, having checked that the build did just what it said."""
    planned = project.to_build()
    project.build()
    assert project.built == sorted(planned)
    return planned


def test_plan_builds_nothing(project):
    assert len(project.recipe().to_build()) == 6
    assert sorted(path.name for path in project.path.iterdir()) == [
        "dagster.yaml",
        "recipes",
        "workspace.yaml",
    ]


def test_touch_rename_and_settings_that_cannot_change_the_result_rebuild_nothing(built):
    (built.path / "data/a.jsonl").touch()
    (built.path / "data/b.jsonl").rename(built.path / "data/z.jsonl")
    built.recipe(
        train={"checkpoint_every": 3, "processes": 2, "seed": 0},
        tracking={"trackers": ["wandb"]},
        adapter={"alpha": 16.0},
    )
    assert rebuilds(built) == {}
    assert built.recipe("twin").to_build("twin") == {}
    assert {example["source"] for example in built.examples()} == {
        "data/a.jsonl",
        "data/c.jsonl",
        "data/z.jsonl",
    }


def test_edit_rebuilds_one_file_even_with_its_size_and_date_restored(built):
    path = built.path / "data/b.jsonl"
    before = path.stat()
    path.write_text(path.read_text().replace("oat", "rye", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    reasons = rebuilds(built)
    assert sorted(reasons) == sorted([*DOWNSTREAM, "raw_corpus[data/b.jsonl]", "packed_shards[data/b.jsonl]"])
    assert reasons["raw_corpus[data/b.jsonl]"] == "the file's content changed"
    assert reasons["training_set"] == "data/b.jsonl was edited"


def test_new_learning_rate_keeps_shards_and_svd(built):
    ((asset, reason),) = rebuilds(built.recipe(train={"learning_rate": 0.001})).items()
    assert asset == "lora_adapter"
    assert reason.startswith("train.learning_rate changed from 0.005 to 0.001")


def test_deleted_file_leaves_training(built):
    (built.path / "data/c.jsonl").unlink()
    built.recipe(train={"steps": None, "epochs": 1})
    reasons = rebuilds(built)
    assert sorted(reasons) == DOWNSTREAM
    assert reasons["training_set"] == "data/c.jsonl was removed"
    assert len(built.examples()) == 20
    assert built.manifest("lora_adapter")["metrics"]["tokens"] == sum(
        len(e["input_ids"]) for e in built.examples()
    )


def test_vocabulary_and_template_are_in_the_fingerprint(project, tmp_path):
    model = shutil.copytree(project.model, tmp_path / "model")
    project.write("mine.jinja", "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    first = project.recipe(model={"name": str(model)}, data={"template": "mine.jinja"}).examples()
    shard = "packed_shards[bundled:orders.jsonl]"

    project.write("mine.jinja", "{% for m in messages %}>{{ m.content }}</s>{% endfor %}")
    assert project.to_build()[shard] == "the chat template changed"
    second = project.examples()
    description = json.loads((model / "tokenizer.json").read_text())
    description["model"]["merges"] = description["model"]["merges"][:50]
    (model / "tokenizer.json").write_text(json.dumps(description))
    assert project.to_build()[shard] == "the tokenizer changed"
    assert first != second != project.examples()

    tiny.model("llama", hidden_size=32).save_pretrained(model)
    assert shard not in project.to_build()


@pytest.mark.parametrize("files", [3, 101])
def test_one_changed_shard_among_many_reaches_the_training_set(project, files):
    for number in range(files):
        project.write(f"data/{number}.jsonl", [ORDERS[number]])
    before = project.recipe().build(asset="training_set")
    project.write("data/1.jsonl", [ORDERS[200]])
    assert project.build(asset="training_set").manifest["fingerprint"] != before.manifest["fingerprint"]
    assert project.built == ["packed_shards[data/1.jsonl]", "raw_corpus[data/1.jsonl]", "training_set"]


def test_truncated_result_is_built_again(built):
    (built.path / "outputs/default/svd_checkpoint/components.safetensors").write_bytes(b"")
    assert rebuilds(built) == {"svd_checkpoint": "its stored result is missing or damaged"}


def test_two_builds_at_once_make_each_result_once(project):
    def build(_):
        graph = project.graph()
        builder = Builder(graph.store, print)
        builder.ensure([graph.node("training_set")])
        return [node.asset for node in builder.built]

    project.recipe()
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(build, range(2))
    assert sorted(first + second) == ["packed_shards", "raw_corpus", "training_set"]


def test_file_that_changes_while_it_is_read_is_not_stored(project, monkeypatch):
    project.write("data/a.jsonl", ORDERS[:2])
    real = raw_corpus.write_corpus
    monkeypatch.setattr(
        raw_corpus, "write_corpus", lambda *args: project.write("data/a.jsonl", ORDERS[:3]) and real(*args)
    )
    with pytest.raises(UserError, match="changed while it was being read"):
        project.recipe().examples()
    assert not (project.path / ".lm_assets/results").exists()


def test_moved_project_keeps_its_results(built, tmp_path):
    built.path = built.path.rename(tmp_path / "moved")
    assert built.to_build() == {}
    assert built.manifest("lora_adapter")["metrics"]["steps"] == 8


def test_plan_does_not_call_a_change_of_budget_a_change_of_default(project):
    project.recipe(train={"steps": 1}).build()
    project.write(
        "recipes/default.yaml",
        (project.path / "recipes/default.yaml").read_text().replace('"steps": 1, ', ""),
    )
    assert "train.epochs changed from null to its default, 1" in project.to_build()["lora_adapter"]
