"""What `gc`, an edit, a copy or a move must not cost."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_assets import api
from lm_assets.store.hashing import hash_file
from lm_assets.store.outputs import current_outputs
from lm_assets.store.store import Store
from lm_assets_tests.project import BIN, ORDERS, Project, program
from lm_assets_tests.training.test_loop import PLAIN, checkpoints, stop_at

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

QUICK = {"adapter": PLAIN, "train": {"steps": 2, "checkpoint_every": 1}}
OUTPUT = "outputs/default/lora_adapter"


def stop(project, name):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 1)
        project.build(name)


def test_a_stopped_run_outlives_gc_whatever_happens_to_its_recipe(project, monkeypatch):
    project.write("data/a.jsonl", ORDERS[:8])
    project.write("more/b.jsonl", ORDERS[8:16])
    monkeypatch.setattr("lm_assets.backends.backend.resolve_precision", lambda *_: "fp32")
    recipe = QUICK | {"data": {"sources": ["data", "more"]}, "sweep": {"train.seed": [1, 2]}}
    recipe["train"] = QUICK["train"] | {"precision": "auto"}
    stop(project.recipe("try", **recipe), "try-seed2")
    saved, path = checkpoints(project), project.path / "recipes/try.yaml"
    shutil.rmtree(project.path / "outputs")

    def collected():
        assert "unfinished run" in project.command("gc", "--delete")
        assert checkpoints(project) == saved

    path.write_text("sweep: [")
    collected()
    project.recipe("try", **recipe | {"sweep": {"train.seed": [1, 2], "adapter.rank": [4]}})
    collected()
    project.recipe("try", **recipe)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("lm_assets.backends.backend.resolve_precision", lambda *_: "bf16")
        collected()
    (project.path / "more").rename(project.path / "away")
    collected()
    path.rename(project.path / "recipes/renamed.yaml")
    collected()
    (project.path / "away").rename(project.path / "more")
    assert project.build("renamed-seed2").metrics["resumed_from_step"] == 1
    assert project.built == ["renamed-seed2/lora_adapter"]


def test_an_unfinished_run_goes_only_when_named_or_old(project):
    for seed in (1, 2):
        stop(project.recipe(**QUICK | {"train": QUICK["train"] | {"seed": seed}}), "default")
    named, old = checkpoints(project)
    assert "does not name one unfinished run" in project.command("gc", "--abandon", "abc", status=1)
    project.command("gc", "--abandon", named.parts[-3][:8])
    project.command("gc", "--delete", "--abandon-after", "30")
    assert checkpoints(project) == [named, old]
    project.command("gc", "--delete", "--abandon", named.parts[-3][:8])
    assert checkpoints(project) == [old]
    os.utime(old, (time.time() - 31 * 86400,) * 2)
    project.command("gc", "--delete", "--abandon-after", "30")
    assert checkpoints(project) == []


def test_an_edited_card_and_a_file_beside_it_are_named_and_kept(project):
    first = project.recipe(**QUICK).build()
    card = (first.path / "README.md").read_text() + "My line.\n"
    project.write(f"{OUTPUT}/README.md", card)
    project.write(f"{OUTPUT}/notes.txt", "Mine.")
    assert project.to_build() == {}
    assert (project.build(), project.built) == (first, [])
    assert "README.md was changed" in project.log[-1]
    assert "is whole" in project.command("verify")

    project.recipe(**QUICK | {"train": {"steps": 3}}).build()
    assert "README.md, notes.txt" in project.command("gc", "--delete")
    assert [(first.path / name).read_text() for name in ("README.md", "notes.txt")] == [card, "Mine."]


def test_any_other_edit_is_kept_aside_and_only_the_weights_cost_a_build(project):
    first = project.recipe(**QUICK).build()
    for name, built in (("generation_config.json", []), ("adapter_model.safetensors", ["lora_adapter"])):
        project.write(f"{OUTPUT}/{name}", "{}")
        project.write(f"{OUTPUT}/own/notes.txt", "Mine.")
        project.build()
        assert project.built == built
        assert hash_file(project.path / OUTPUT / name) == first.manifest["files"][name]["sha256"]
        (kept,) = project.path.glob(f".lm_assets/kept/*/{name}")
        assert kept.read_text() == "{}"
        assert name in project.log[-1] and kept.parent.name in project.log[-1]
    assert (kept.parent / "own/notes.txt").read_text() == "Mine."


def test_results_hold_no_path_of_this_machine_and_no_recipes_name(project, tmp_path, monkeypatch):
    data = {"sources": [str(project.write("data/a.jsonl", ORDERS[:20]))], "validation": 2}
    project.recipe(
        "eldest", data=data, model={"init": "random"}, tracking={"trackers": ["tensorboard"]}, **QUICK
    )
    project.recipe("youngest", model={"name": None, "recipe": "eldest"}, data=data, **QUICK)
    for asset in ("serving_adapter", "merged_model"):
        project.build("youngest", asset)
    for path in filter(Path.is_file, project.path.glob(".lm_assets/results/*/*/*")):
        assert not any(
            word.encode() in path.read_bytes() for word in (str(tmp_path.parent), "eldest", "youngest")
        ), path

    monkeypatch.chdir(project.path.rename(tmp_path / "moved"))
    config = json.loads(Path("outputs/youngest/lora_adapter/adapter_config.json").read_text())
    assert Path(config["base_model_name_or_path"], "model.safetensors").exists()


def test_a_project_copied_with_its_links_followed_works(project, tmp_path):
    first = project.recipe(**QUICK).build()
    project.path = shutil.copytree(project.path, tmp_path / "copy", symlinks=False)
    assert project.command("chat", "--prompt", "Hi", "--max-tokens", "2")
    assert "the current model" in project.command("trace", OUTPUT)
    assert "nothing to remove" in project.command("gc", "--delete")
    assert (
        api.load("lora_adapter", project=project.path).manifest == project.build().manifest == first.manifest
    )
    assert project.built == []
    second = project.recipe(**QUICK | {"train": {"steps": 3}}).build()
    assert (project.path / OUTPUT).resolve() == second.path


_READ_ONLY = """
from lm_assets import api
from lm_assets.cli.main import main
import os
assert not os.access(".lm_assets/locks", os.W_OK)
assert [main([command]) for command in ("verify", "plan", "gc")] + [main(["inspect", "--json"])] == [0] * 4
print(api.build().fingerprint)
"""


@pytest.mark.slow
def test_a_store_that_is_read_only_can_be_used(project):
    first = project.recipe(
        **QUICK | {"train": {"steps": 2, "keep_checkpoints": 1, "checkpoint_every": 1}}
    ).build()
    (project.path / ".lm_assets/file_hashes.json").unlink(missing_ok=True)
    subprocess.run(["chmod", "-R", "a-w", ".lm_assets", "outputs"], cwd=project.path, check=True)
    # Root writes anywhere, until it gives that up.
    humbled = [] if os.geteuid() else [program("setpriv"), "--bounding-set=-dac_override"]
    try:
        assert (
            project.run(*humbled, str(BIN / "python"), "-c", _READ_ONLY).stdout.split()[-1]
            == first.fingerprint
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", "."], cwd=project.path, check=True)


def test_a_hub_model_works_offline_once_its_cache_is_gone(project, tmp_path, monkeypatch):
    commit = "c" * 40
    repo = tmp_path / "hub/models--us--tiny"
    shutil.copytree(project.model, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    project.recipe(model={"name": "us/tiny"}, **QUICK).build()
    shutil.rmtree(tmp_path / "hub")
    shutil.rmtree(project.path / ".lm_assets/model_files")  # As a696519 left a store.
    project.write("data/a.jsonl", ORDERS[:20])
    assert "training rows" in project.recipe(model={"name": "us/tiny"}, **QUICK).command("inspect")
    project.build()
    assert project.built == ["lora_adapter"]


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["build", "stop", "edit", "save anew", "rename", "typo", "gc", "gc"]),
        st.integers(0, 1),
    ),
    min_size=6,
    max_size=12,
)


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(actions=ACTIONS)
def test_no_mix_of_builds_stops_edits_and_renames_lets_gc_take_a_current_or_unfinished_result(llama, actions):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), llama)
        store, names, rows, unfinished = Store(project.path), ["a", "b"], [ORDERS[:6], ORDERS[6:12]], {}
        for own in (0, 1):
            project.write(f"data/{own}.jsonl", rows[own])
        for number, (action, own) in enumerate([("build", 0), ("stop", 1), *actions, ("gc", 0)]):
            recipe = project.path / f"recipes/{names[own]}.yaml"
            if action in ("build", "stop"):
                project.recipe(names[own], data={"sources": [f"data/{own}.jsonl"]}, **QUICK)
                project.build(names[own], "training_set")
                node = project.graph(names[own]).node("lora_adapter")
                if action == "stop" and not node.stored() and node.fingerprint not in unfinished:
                    stop(project, names[own])
                    unfinished[node.fingerprint] = [(need.asset, need.fingerprint) for need in node.needs]
                else:
                    resumes = unfinished.pop(node.fingerprint, None)
                    metrics = project.build(names[own]).metrics
                    assert not resumes or metrics["resumed_from_step"] == 1
            elif action in ("edit", "save anew"):
                rows[own] = ORDERS[20 + number : 26 + number] if action == "edit" else rows[own]
                project.write(f"data/{own}.jsonl", [row | {"saved": number} for row in rows[own]])
            elif action == "rename":
                names[own] = f"name{number}"
                recipe.rename(recipe.with_stem(names[own]))
            elif action == "typo":
                recipe.write_text("train: {step: 1}")
            else:
                project.command("gc", "--delete")
                assert all(store.find(asset, own) for (_, asset), own in current_outputs(store).items())
                assert {path.parts[-3] for path in checkpoints(project)} == unfinished.keys()
                assert all(store.find(*need) for needs in unfinished.values() for need in needs)
