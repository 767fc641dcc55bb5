"""Distillation, against TRL's trainer and plain arithmetic, and against itself however a run is cut."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl import DistillationConfig, DistillationTrainer

from lm_assets.errors import UserError
from lm_assets.training.objectives.distillation import Distillation
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, losses
from lm_assets_tests.training.sampled import (
    PROMPTS,
    assert_gradients,
    prompted,
    stopping_often,
    trl_step,
    watch_steps,
)
from lm_assets_tests.training.test_grpo import SAVED, rewound

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}
ON_POLICY = {"on_policy": True, "max_new_tokens": 8}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", stopping_often(tmp_path / "base"))


@pytest.fixture
def distill(tmp_path):
    return {"type": "distill", "teacher": str(tiny.save(tmp_path / "teacher", "granite", hidden_size=32))}


@pytest.mark.parametrize(
    ("policy", "settings"),
    [({}, {"beta": 0}), ({}, {"beta": 0.3, "temperature": 2.0}), (ON_POLICY, {"beta": 1})],
)
def test_loss_and_gradients_are_those_of_trl(project, distill, monkeypatch, policy, settings):
    steps, seen, step = watch_steps(monkeypatch), [], Distillation.step
    monkeypatch.setattr(Distillation, "step", lambda *own: seen.append(step(*own)) or seen[-1])
    rows = [{"prompt": row["prompt"]} for row in PROMPTS[:4]]
    prompted(project, distill | policy | settings, adapter=None, train={"steps": 1, "micro_batch_tokens": 64})
    project.write("data/prompts.jsonl", [row | {"answer": "tea " * n + "cup"} for n, row in enumerate(rows)])
    result, written = project.build(), {}
    for segment in seen[0].segments:
        written[tuple(segment.ids[: segment.mask.argmax()])] = segment.ids[segment.mask].tolist()

    def answers(asked):
        return [written[tuple(ids)] for ids in asked]

    teacher = AutoModelForCausalLM.from_pretrained(distill["teacher"])
    start = (project.model, result, steps[0].weights, rows, answers, settings)
    loss, gradients = trl_step(DistillationTrainer, DistillationConfig, *start, teacher_model=teacher)
    assert losses(result)["train"] == pytest.approx([loss], abs=1e-5)
    assert_gradients(steps[0].gradients, gradients)


def test_held_out_kl_to_a_padded_teacher_is_right_and_falls(project, tmp_path):
    folder = tiny.save(tmp_path / "teacher", "bloom", vocab_size=tiny.VOCABULARY + 64)
    result = project.recipe(objective={"type": "distill", "teacher": str(folder)}, adapter=PLAIN).build()
    models, each = [AutoModelForCausalLM.from_pretrained(own) for own in (folder, project.model)], []
    for example in (own for own in project.examples() if own["split"] == "validation"):
        ids, targets = torch.tensor([example["input_ids"]]), torch.tensor(example["loss_mask"][1:]).bool()
        teacher, student = (m(ids).logits[0, :-1][targets, : tiny.VOCABULARY].softmax(1) for m in models)
        each.append((teacher * (teacher / student).log()).sum(1))
    assert result.metrics["base_val_loss"] == pytest.approx(torch.cat(each).mean().item(), abs=1e-5)
    assert result.metrics["val_loss"] < 0.9 * result.metrics["base_val_loss"]


def test_resuming_changes_no_bit_and_micro_batches_only_rounding(project, distill, tmp_path):
    objective, data = distill | ON_POLICY | {"beta": 0.5}, {"validation": 2}
    unbroken = prompted(project, objective, data=data, train=SAVED).build()
    before, curves = (unbroken.path / "adapter_model.safetensors").read_bytes(), losses(unbroken)
    rewound(project, unbroken)
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 2
    assert ((resumed.path / "adapter_model.safetensors").read_bytes(), losses(resumed)) == (before, curves)
    other = Project(tmp_path / "other", project.model)
    small = prompted(other, objective, data=data, train=SAVED | {"micro_batch_tokens": 16}).build()
    assert losses(small)["train"] == pytest.approx(curves["train"], abs=1e-5)


def test_another_recipe_teaches_and_is_built_first(project):
    project.recipe("expert", adapter=PLAIN)
    project.recipe(objective={"type": "distill", "teacher": {"recipe": "expert"}}, adapter=PLAIN)
    assert "expert/merged_model" in project.graph().layout["lora_adapter"]
    first = project.build()
    assert {"expert/lora_adapter", "expert/merged_model"} <= set(project.built)
    assert first.metrics["val_loss"] < first.metrics["base_val_loss"]
    assert not project.to_build()
    project.recipe("expert", adapter=PLAIN, train={"seed": 1})
    assert "lora_adapter" in project.to_build()


def test_a_teacher_with_other_tokens_is_refused(project, distill):
    other = tiny.tokenizer().train_new_from_iterator(["other words entirely"], 300)
    other.save_pretrained(distill["teacher"])
    with pytest.raises(UserError, match=r"objective\.teacher: has another vocabulary"):
        project.recipe(objective=distill, adapter=PLAIN).build()


@pytest.mark.parametrize(
    ("objective", "said"),
    [
        ({"teacher": None}, "objective.teacher: is required"),
        ({"teacher": "./gone"}, "objective.teacher: there is no folder"),
        ({"teacher": {"url": "x"}}, "objective.teacher: must be a Hub id"),
        ({"teacher": {"recipe": "default"}}, "goes in a circle"),
        ({"teacher": {"recipe": "gone"}}, "objective.teacher: There is no recipes/gone.yaml"),
        ({"beta": 2}, "objective.beta: must be from 0 to 1"),
        ({"max_new_tokens": 9}, "objective.max_new_tokens: has no effect"),
    ],
)
def test_refusals(project, distill, objective, said):
    with pytest.raises(UserError, match=said):
        project.recipe(objective=distill | objective).build()
