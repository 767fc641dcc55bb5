"""Damage, `verify` and `gc`."""

import json
import shutil
import subprocess
import time

import pytest

from lm_assets.store import hashing
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets_tests.project import BIN, ORDERS, Project
from lm_assets_tests.training.test_loop import PLAIN, checkpoints, stop_at

pytestmark = pytest.mark.usefixtures("in_process")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [flip, cut])
def test_damage_is_named_and_just_that_is_replaced(project, damage):
    project.write("data/a.jsonl", ORDERS[:20])
    project.write("data/b.jsonl", ORDERS[20:40])
    weights = project.recipe().build().manifest["files"]["adapter_model.safetensors"]
    assert "is whole" in project.command("verify")
    graph = project.graph()
    for node, name in (
        (graph.file_node("packed_shards", graph.resolved.sources[0]), "tokens.arrow"),
        (graph.node("svd_checkpoint"), "components.safetensors"),
        (graph.node("training_set"), "manifest.json"),
        (graph.node("lora_adapter"), "adapter_model.safetensors"),
    ):
        damage(path := graph.store.result_path(node.asset, node.fingerprint) / name)
        assert list(project.to_build()) == [node.label]
        assert project.command("verify", status=1).count("damaged  ") == 1
        assert str(path.relative_to(project.path)) in project.command("verify", status=1)
        assert project.build().manifest["files"]["adapter_model.safetensors"] == weights
        assert project.built == [node.label]
    assert "is whole" in project.command("verify")


def test_verify_finds_rot_that_leaves_a_files_stamp_alone(project, monkeypatch):
    monkeypatch.setattr(hashing, "file_stamp", lambda path: [path.stat().st_size, 0, 0, 0])
    result = project.recipe(adapter=PLAIN, train={"keep_checkpoints": 1, "checkpoint_every": 4}).build()
    project.build()
    flip(result.path / "adapter_model.safetensors")
    flip(checkpoints(project)[0] / "weights.pt")
    assert not project.to_build()
    named = project.command("verify", status=1)
    assert "adapter_model.safetensors" in named
    assert "checkpoints/step-00000008" in named
    assert list(project.to_build()) == ["lora_adapter"]


def test_gc_keeps_outputs_and_stopped_runs_and_removes_the_rest(project, monkeypatch):
    project.write("data/a.jsonl", ORDERS[:20])
    settings = {"adapter": PLAIN, "data": {"validation": 4}, "train": {"checkpoint_every": 4}}
    old = project.recipe(**settings).build()
    project.write("data/a.jsonl", ORDERS[20:40])
    project.build(asset="evaluation")
    current = project.build()
    stop_at(monkeypatch, 4)
    project.write("data/a.jsonl", ORDERS[40:60])
    with pytest.raises(KeyboardInterrupt):
        project.build()

    before, listed = sorted(project.path.glob(".lm_assets/results/*/*/*")), project.command("gc")
    assert old.fingerprint in listed
    assert sorted(project.path.glob(".lm_assets/results/*/*/*")) == before
    assert "Removed 5 folders" in project.command("gc", "--delete")  # Four results, and its run.
    assert not old.path.exists()
    assert "nothing to remove" in project.command("gc")
    traced = json.loads(project.command("trace", old.fingerprint, "--json"))[0]
    assert (traced["state"], traced["files"][0]["name"]) == ("removed", "data/a.jsonl")

    assert project.build().metrics["resumed_from_step"] == 4
    project.write("data/a.jsonl", ORDERS[20:40])
    project.build(asset="evaluation")
    assert (project.built, project.build()) == ([], current)


def test_gc_leaves_a_job_whose_recipe_has_gone(project, monkeypatch):
    save = Checkpoints.save

    def save_and_collect(*arguments):
        save(*arguments)
        shutil.rmtree(project.path / "recipes", ignore_errors=True)
        shutil.rmtree(project.path / "outputs", ignore_errors=True)
        assert "nothing to remove" in project.command("gc", "--delete")

    monkeypatch.setattr(Checkpoints, "save", save_and_collect)
    assert project.recipe("brief", train={"checkpoint_every": 4}).build("brief").metrics["steps"] == 8


@pytest.mark.slow
def test_two_runs_in_a_new_project_build_each_result_once_while_gc_runs(project, tmp_path):
    project.recipe().recipe("other", train={"seed": 1})
    commands = [
        subprocess.Popen(
            [BIN / "dagster", "asset", "materialize", "--select", selection],
            cwd=project.path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for selection in ("lora_adapter", "other/lora_adapter")
    ]
    while any(command.poll() is None for command in commands):
        assert "nothing to remove" in project.command("gc", "--delete")
        time.sleep(1)
    output = "".join(command.stdout.read() for command in commands)
    assert [command.returncode for command in commands] == [0, 0], output
    built = [
        line.split()[1].split("/")[-1].partition("[")[0]
        for line in output.splitlines()
        if line[:6] == "Built "
    ]
    shared = ["base_weights", "packed_shards", "raw_corpus", "svd_checkpoint", "training_set"]
    assert sorted(built) == sorted([*shared, "lora_adapter", "lora_adapter"])
    alone = Project(tmp_path / "alone", project.model).recipe().build().manifest["files"]
    assert (
        project.manifest("lora_adapter")["files"]["adapter_model.safetensors"]
        == alone["adapter_model.safetensors"]
    )
