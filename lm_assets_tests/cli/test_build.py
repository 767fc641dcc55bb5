import json
import os
import signal
import subprocess
from pathlib import Path

import dagster as dg
import pytest

from lm_assets.cli.main import main
from lm_assets.errors import UserError
from lm_assets.recipe.overrides import parse
from lm_assets.training.loop import Loop
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import BIN, ORDERS

PLAIN = {"init": "default"}


@pytest.fixture
def build(project, in_process, monkeypatch, capfd):
    """The run's lines go to the process's own streams."""
    monkeypatch.chdir(project.path)
    project.write("data/a.jsonl", ORDERS[:12])

    def run(*arguments, status=0):
        assert main(["build", *arguments]) == status, capfd.readouterr()
        return capfd.readouterr()[bool(status)]

    return run


def states(project):
    entries = json.loads(project.command("status", "--json"))["assets"]
    return {own["recipe"]: own for own in entries if own["asset"] == "lora_adapter"}


def last_line(output):
    return json.loads(output.splitlines()[-1])


def test_a_tag_is_exported_whether_or_not_its_recipe_still_gives_it(project, build):
    project.recipe(train={"steps": 2}, adapter=PLAIN)
    model = project.build().fingerprint
    project.command("tag", "default", "prod")
    merged = last_line(build("merged_model", "--recipe", "prod", "--json"))
    assert model in json.loads(Path(merged["path"], "manifest.json").read_text())["inputs"].values()
    project.recipe(train={"steps": 3}, adapter=PLAIN)
    served = last_line(build("serving_adapter", "--recipe", model[:8], "--json"))
    assert json.loads(Path(served["path"], "manifest.json").read_text())["inputs"] == {"lora_adapter": model}
    assert project.manifest("lora_adapter")["fingerprint"] == model


def test_a_variant_is_the_model_of_the_same_file_and_leaves_the_recipe_alone(project, build):
    project.recipe(train={"steps": 2}, adapter=PLAIN)
    own = last_line(build("--json"))
    settings = ("--set", "Train.Learning-Rate = 1e-3", "--set", "train.epochs=1")
    assert json.loads(project.command("plan", *settings, "--estimate", "--json"))["steps"] == 3
    assert not (project.path / ".lm_assets/variants").exists()
    output = build(*settings, "--json")
    variant, name = last_line(output), "default-epochs1-lr0.001"
    assert f"This variant is `{name}`" in output
    assert json.loads(Path(variant["path"], "manifest.json").read_text())["metrics"]["steps"] == 3
    assert project.manifest("lora_adapter")["fingerprint"] == own["fingerprint"] != variant["fingerprint"]
    project.write("recipes/same.yaml", "extends: default\ntrain: {learning_rate: 0.001, epochs: 1}")
    assert project.graph("same").node("lora_adapter").fingerprint == variant["fingerprint"]
    (project.path / "recipes/same.yaml").unlink()

    with dg.DagsterInstance.from_config(str(project.path)) as history:
        assert [run.is_success for run in history.get_runs()] == [True, True]
        event = history.get_latest_materialization_event(dg.AssetKey([name, "lora_adapter"]))
        assert event.asset_materialization.tags["dagster/data_version"] == variant["fingerprint"]
        assert "lm_assets/process" in history.get_run_by_id(event.run_id).tags
    assert variant["fingerprint"] in project.command("trace", name)
    assert variant["fingerprint"] in project.command("compare", "--json")
    assert {recipe: own["state"] for recipe, own in states(project).items()} == {
        "default": "built",
        name: "built",
    }
    project.recipe(train={"steps": 3}, adapter=PLAIN)
    assert [states(project)[recipe]["state"] for recipe in ("default", name)] == ["stale", "built"]
    assert "train.steps changed from 2 to 3" in project.command("status")

    stored = Path(variant["path"]).resolve()
    assert f"Kept the variant `{name}`" in project.command("gc", "--delete")
    project.command("gc", "--abandon", name)
    assert stored.exists()
    project.command("gc", "--abandon", name, "--delete")
    assert not stored.exists()
    assert list(states(project)) == ["default"]


@pytest.mark.slow
def test_a_sweep_builds_each_variant_and_a_set_key_takes_the_place_of_a_swept_one(project, build):
    sweep = {"train.learning_rate": [0.005, 1e-6], "train.seed": [0, 1]}
    project.recipe("s", data={"validation": 4}, train={"steps": 1}, adapter=PLAIN, sweep=sweep)
    output = build("s", "--set", "train.seed=1", "--json")
    names = ["s-lr1e-06-seed1", "s-lr0.005-seed1"]
    assert [json.loads(line)["recipe"] for line in output.splitlines()[-2:]] == names
    assert [recipe for recipe, own in states(project).items() if own["state"] == "built"] == sorted(names)
    assert f"lm-assets compare {' '.join(sorted(names))}" in output
    output = build("--recipe", "s", "--json")
    losses = {name: project.manifest("lora_adapter", name)["metrics"]["val_loss"] for name in states(project)}
    best = min(losses, key=losses.get)
    assert (len(losses), last_line(output)["recipe"]) == (4, best)
    assert f"The best by val_loss is {best}." in output


def test_a_variant_takes_neither_the_name_of_another_nor_a_password(project, build):
    project.recipe().recipe("default-seed1")
    assert last_line(build("training_set", "--set", "train.seed=1", "--json"))["recipe"].startswith(
        "default-seed1-"
    )
    teacher = "{url: 'http://me:hush@127.0.0.1:9/v1?key=hush', name: big}"
    for _ in range(2):
        output = build("base_weights", "--set", f"data.sources=[{{path: data, answered_by: {teacher}}}]")
        assert "`default-url`" in output
    assert "key=hush" in project.graph("default-url").recipe.data.sources[0].answered_by["url"]
    files = [path for path in project.path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hush" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.step=3", "did you mean `train.steps`"),
        ("train.steps=many", "--set: train.steps: should be"),
        ("train.steps", "is not KEY=VALUE"),
        ("train.steps=", "is not KEY=VALUE"),
        ("data.sources.0.path=a", "replaced whole"),
        ("data.sources.path=a", "replaced whole"),
        ("data.sources=[a", "not valid YAML"),
        ("extends=eva", "only be written in a recipe"),
        ("train.seed=1 train.SEED=2", "given twice"),
        ("adapter=null adapter.rank=4", "keep one"),
        ("train.steps=1 train.epochs=2", "--set: train."),
    ],
)
def test_a_bad_setting_is_refused_and_makes_no_variant(project, setting, message):
    project.recipe()
    assert message in project.command("plan", *(f"--set={own}" for own in setting.split()), status=1)
    assert not (project.path / ".lm_assets").exists()


def test_values_are_read_as_a_shell_leaves_them():
    typed = ["data.system=Be brief: no #tags, a=b", "data.validation=10%", "adapter.targets=[q_proj, v_proj]"]
    assert parse([*typed, "data.template_variables.showDate=False", "adapter.init=EVA"]) == {
        "data.system": "Be brief: no #tags, a=b",
        "data.validation": 0.1,
        "adapter.targets": ["q_proj", "v_proj"],
        "data.template_variables.showDate": False,
        "adapter.init": "eva",
    }


def test_status_and_plan_say_how_far_a_run_is_and_where_it_carries_on(project, in_process, monkeypatch):
    monkeypatch.setattr("lm_assets.progress.SECONDS_BETWEEN_LINES", 0)
    project.recipe(train={"steps": 9, "checkpoint_every": 3})
    assert states(project)["default"]["state"] == "unbuilt"
    assert not (project.path / ".lm_assets").exists()
    apply, seen = Loop.apply, []

    def look():
        entry = states(project)["default"]
        return entry["state"], entry["step"], entry["steps"], project.to_build()["lora_adapter"]

    def watched(loop, step, work):
        if step == 6:
            seen.append(look())
            raise KeyboardInterrupt
        return apply(loop, step, work)

    monkeypatch.setattr(Loop, "apply", watched)
    with pytest.raises(KeyboardInterrupt):
        project.build()
    assert [*seen, look()] == [
        ("running", 5, 9, "running, at step 5 of 9"),
        ("stopped", 3, 9, "was stopped, and carries on from step 3 of 9"),
    ]
    project.recipe(train={"steps": 9, "seed": 1})
    assert "step 3 of 9; its recipe or data has changed since" in project.command("status")


def test_a_stopped_variant_resumes_and_its_run_outlives_it_where_a_recipe_needs_that(
    project, build, monkeypatch
):
    project.recipe(train={"steps": 4, "checkpoint_every": 2})
    apply, taken = Loop.apply, []

    def failing(loop, step, work):
        if step == 3:
            assert "is being built" in project.command("gc", "--abandon", "default-seed5", status=1)
            raise UserError("The disk is full.")
        taken.append(step)
        return apply(loop, step, work)

    with monkeypatch.context() as patched:
        patched.setattr(Loop, "apply", failing)
        assert "The disk is full." in build("--set", "train.seed=5", status=1)
        assert "The disk is full." in build("default-seed5", status=1)
    assert taken == [1, 2]
    assert (
        states(project)["default-seed5"]["reason"]
        == "failed, and carries on from step 2 of 4: The disk is full."
    )
    project.recipe(train={"steps": 4, "seed": 5}).command("gc", "--delete", "--abandon", "default-seed5")
    project.build(asset="training_set")
    assert {recipe: own["step"] for recipe, own in states(project).items()} == {"default": 2}


@pytest.mark.slow
def test_ctrl_c_ends_either_command_with_one_line_and_a_kill_is_told_from_a_run(project):
    project.recipe(train={"steps": 100_000, "checkpoint_every": 90_000}, adapter=PLAIN)
    log, saved = project.path / "log", 0
    ours, dagster = (
        [BIN / "lm-assets", "build"],
        [BIN / "dagster", "asset", "materialize", "--select", "lora_adapter"],
    )
    for words, ending in ((ours, signal.SIGINT), (dagster, signal.SIGINT), (ours, signal.SIGKILL)):
        with log.open("w") as file:
            command = subprocess.Popen(
                words,
                cwd=project.path,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(
                    signal.SIGINT, signal.SIG_DFL
                ),  # As a terminal's shell does.
            )
        try:
            eventually(
                lambda own=command: "Training:" in log.read_text() or own.poll() is not None, pause=0.1
            )
            assert f"step {saved + 1} of 100000" in log.read_text()
            running = states(project)["default"]
            assert running["state"] == "running" and running["step"] > saved
            os.killpg(command.pid, ending)
            status = command.wait(300)
        finally:
            command.kill()
        stopped = states(project)["default"]
        assert (stopped["state"], stopped["steps"]) == ("stopped", 100_000)
        if ending == signal.SIGKILL:
            assert stopped["reason"] == f"was killed, and carries on from step {saved:,} of 100,000"
            continue
        saved, lines = stopped["step"], log.read_text().splitlines()
        assert lines[-1] == f"Stopped after saving step {saved}. The same command carries on from there."
        assert lines[-2].startswith("Training:")
        assert status == 130
