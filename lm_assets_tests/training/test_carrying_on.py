"""A run that carries on from another's checkpoint, against the same run made at once in a fresh project."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lm_assets.errors import UserError
from lm_assets.registry.references import find_model
from lm_assets.store.shared import open_store
from lm_assets.training.loop import Loop
from lm_assets_tests.project import ORDERS, Project, losses, merged
from lm_assets_tests.training.sampled import GRPO, prompted, watch_steps
from lm_assets_tests.training.test_loop import PLAIN, checkpoints, stop_at

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

CONSTANT = {"schedule": "constant", "warmup": 2}
COUNTS = ("steps", "tokens", "trained_tokens", "computed_tokens", "train_loss", "val_loss", "base_val_loss")


@pytest.fixture
def trained(monkeypatch):
    """The steps that have been taken."""
    steps, apply = [], Loop.apply
    monkeypatch.setattr(Loop, "apply", lambda loop, step, work: steps.append(step) or apply(loop, step, work))
    return steps


def recipe(project, changes, **train):
    changes = merged({"adapter": PLAIN, "data": {"validation": 2}, "train": CONSTANT}, changes)
    changes["train"] = changes["train"] | train
    if changes.get("objective") == GRPO:
        return prompted(project, **changes)
    if "objective" not in changes:
        project.write("data/a.jsonl", ORDERS[:12])
    return project.recipe(**changes)


def assert_as_unbroken(project, result, changes, **train):
    whole = recipe(Project(project.path.with_name("unbroken"), project.model), changes, **train).build()
    assert "resumed_from_step" not in whole.metrics
    assert result.fingerprint == whole.fingerprint
    files = [name for name in whole.manifest["files"] if name != "README.md"]
    assert {name: result.manifest["files"][name] for name in files} == {
        name: whole.manifest["files"][name] for name in files
    }
    assert [result.metrics[key] for key in COUNTS] == [whole.metrics[key] for key in COUNTS]


def test_20_steps_and_20_more_give_the_weights_of_40_at_once(project, trained):
    changes = {"adapter": {"init": "eva", "dropout": 0.1}, "train": {"warmup": 0.03}}
    first = recipe(project, changes, steps=20).build()
    recipe(project, changes, steps=40)
    assert f"carries on from step 20 of the run {first.fingerprint[:8]}" in project.to_build()["lora_adapter"]
    assert "Training takes 20 steps" in project.command("plan")
    project.command("gc", "--delete")
    result = project.build()
    assert trained == list(range(1, 41))
    assert_as_unbroken(project, result, changes, steps=40)


BEST = {"validate_every": 2, "keep_best": True, "patience": 9, "learning_rate": 0.05}
PAIRS = {"objective": {"type": "dpo"}, "data": {"sources": ["bundled:order_pairs.jsonl"]}}
EPOCHS = {"steps": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "first", "then", "left"),
    [
        ({"train": {"schedule": "wsd", "decay": 0.4}}, {"steps": 5}, {"steps": 8}, range(4, 9)),
        ({}, {"steps": 4}, {"steps": 7, "schedule": "wsd", "decay": 3}, range(5, 8)),
        ({"adapter": None, "train": {"keep_checkpoints": 1}}, {"steps": 3}, {"steps": 5}, [4, 5]),
        (
            {"train": EPOCHS | {"keep_checkpoints": "all", "checkpoint_every": 1}},
            {"epochs": 1},
            {"epochs": 2},
            [3, 4, 5],
        ),
        ({"train": BEST}, {"steps": 5}, {"steps": 8}, [6, 7, 8]),
        ({}, {"steps": 4}, {"steps": 6, "validate_every": 4}, [5, 6]),
        ({"objective": GRPO}, {"steps": 2}, {"steps": 3}, [3]),
    ],
    ids=["wsd", "a decay", "whole model", "short last step", "keep_best", "validation is due", "grpo"],
)
def test_longer_run_trains_only_the_missing_steps(project, trained, changes, first, then, left):
    recipe(project, changes, **first).build()
    trained.clear()
    result = recipe(project, changes, **then).build()
    assert trained == list(left)
    assert_as_unbroken(project, result, changes, **then)


def test_dpo_carries_on_though_it_reaches_more_rows(project, trained):
    recipe(project, PAIRS, steps=2).build()
    result = recipe(project, PAIRS, steps=4).build()
    assert trained == [1, 2, 3, 4]
    whole = recipe(Project(project.path.with_name("unbroken"), project.model), PAIRS, steps=4).build()
    assert result.fingerprint == whole.fingerprint
    assert losses(result)["train"] == pytest.approx(losses(whole)["train"], abs=1e-4)


def test_stopped_run_is_carried_on_and_damage_is_passed_over(project, trained, monkeypatch):
    stop_at(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        recipe(project, {}, steps=6, checkpoint_every=2).build()
    (checkpoints(project)[-1] / "optimizer.pt").write_bytes(b"")
    trained.clear()
    result = recipe(project, {}, steps=7).build()
    assert trained == [3, 4, 5, 6, 7]
    assert_as_unbroken(project, result, {}, steps=7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "advice", "mended"),
    [
        ({"train": {"schedule": "cosine"}}, "use `train.schedule: wsd`", None),
        ({"train": {"warmup": 0.5}}, "set `train.warmup: 2`", {"warmup": 2}),
        ({"train": {"validate_every": 0.3}}, "set `train.validate_every: 2`", {"validate_every": 2}),
        ({"adapter": {"type": "adalora"}}, "AdaLoRA prunes by the length of the run", None),
        ({"adapter": None}, "set `train.keep_checkpoints: 1`", None),
    ],
)
def test_plan_and_log_say_why_a_run_cannot_carry_on(project, trained, changes, advice, mended):
    recipe(project, changes, steps=4).build()
    assert advice in recipe(project, changes, steps=8).command("plan")
    assert json.loads(project.command("plan", "--estimate", "--json"))["steps"] == 8
    if mended:
        recipe(project, changes, steps=8, **mended).build()
        assert trained == list(range(1, 9))
    else:
        assert "resumed_from_step" not in project.build().metrics
        assert any(advice in line for line in project.log)


def test_other_settings_or_rows_never_carry_on(project):
    recipe(project, {}, steps=2).build()
    for change in ({"seed": 1}, {"weight_decay": 0.1}, {"learning_rate": 0.1}):
        assert "resumed_from_step" not in recipe(project, {}, steps=4, **change).build().metrics
    recipe(project, {}, steps=4).write("data/a.jsonl", ORDERS[1:13])
    assert "resumed_from_step" not in project.build().metrics


def test_wsd_keeps_the_checkpoint_where_its_decay_begins(project):
    project.recipe(adapter=PLAIN, train={"schedule": "wsd", "steps": 20, "checkpoint_every": 1}).build()
    assert [path.name for path in checkpoints(project)] == ["step-00000018"]
    project.recipe(adapter=PLAIN, train={"schedule": "wsd", "steps": 1000})
    assert "carries on from step 18" in project.to_build()["lora_adapter"]


def test_another_machine_carries_on_through_object_storage(project, trained):
    other = Project(project.path.with_name("other"), project.model)
    for machine, steps in ((project, 2), (other, 4)):
        machine.write("lm_assets.yaml", f"store: memory://{project.path.parent.name}")
        result = recipe(machine, {}, steps=steps).build()
    assert trained == [1, 2, 3, 4]
    assert_as_unbroken(project, result, {}, steps=4)


@pytest.mark.parametrize("adapter", [PLAIN, None])
def test_kept_checkpoint_becomes_a_model_without_training(project, monkeypatch, adapter):
    steps = watch_steps(monkeypatch)
    train = BEST | {"schedule": "cosine", "steps": 6, "checkpoint_every": 1, "keep_checkpoints": "all"}
    whole = recipe(project, {"adapter": adapter}, **train).build()
    recipe(project, {"adapter": adapter}, **train, stop_at_step=3)
    assert "nothing is trained" in project.command("plan")
    result = project.build()
    assert len(steps) == 6
    assert result.metrics["steps"] == result.metrics["result_step"] == 3
    assert losses(result)["train"] == losses(whole)["train"][:3]
    assert find_model(open_store(project.path), result.fingerprint[:8]).fingerprint == result.fingerprint
    model = AutoModelForCausalLM.from_pretrained(project.model if adapter else result.path)
    loaded = PeftModel.from_pretrained(model, result.path).get_base_model() if adapter else model
    assert all(torch.equal(loaded.get_parameter(name), held) for name, held in steps[3].weights.items())
    assert load_file(project.build(asset="merged_model" if adapter else None).path / "model.safetensors")
    with pytest.raises(UserError, match="the run has only 6 steps"):
        recipe(project, {"adapter": adapter}, **train, stop_at_step=7).build()
