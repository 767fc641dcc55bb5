import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from transformers import AutoConfig, AutoModelForCausalLM

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets.models.hardware.costs import Shape
from lm_assets.reports import estimate
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS
from lm_assets_tests.training.sampled import GRPO, prompted

PLAIN = {"adapter": {"init": "default"}}
PAIRS = {"objective": {"type": "dpo"}, "data": {"sources": ["bundled:order_pairs.jsonl"]}}


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3", "gemma2", "gpt2", "gpt_neox", "bloom"])
def test_parameters_are_those_that_transformers_makes(kind):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        made = AutoModelForCausalLM.from_config(config).num_parameters()
    assert Shape.of(config.to_dict()).parameters == pytest.approx(made, rel=0.01)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe"])
def test_experts_are_counted_as_transformers_makes_them(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=6, layer_types=None)
    with torch.device("meta"):
        made = AutoModelForCausalLM.from_config(config)
    stacked = sum(p.numel() for p in made.parameters() if p.ndim == 3)
    shape = Shape.of(config.to_dict())
    assert shape.parameters == pytest.approx(made.num_parameters(), rel=0.01)
    assert shape.in_experts == stacked
    idle = stacked * (1 - config.num_experts_per_tok / shape.experts[0].held * len(_stacks(made)))
    assert shape.in_blocks - shape.active == pytest.approx(idle)


def _stacks(model):
    return [name for name, _ in model.named_parameters() if name.endswith("experts.down_proj")]


def test_estimate_gives_the_steps_and_tokens_of_the_run(project, in_process):
    project.recipe(adapter={"init": "default"}, train={"steps": None, "epochs": 1, "batch_size": 64})
    before = json.loads(project.command("plan", "--estimate", "--json"))
    assert (before["counted"], before["steps"], before["fits"]) == (False, None, True)
    assert not (project.path / ".lm_assets/results").exists()
    project.build(asset="training_set")
    assert json.loads(project.command("plan", "--estimate", "--json"))["fits"] is True
    text, metrics = project.command("plan"), project.build().metrics
    assert f"Training takes {metrics['steps']} steps, about {metrics['tokens']:,} tokens" in text
    assert {line.split()[0] for line in project.command("plan").splitlines()} == {"reuse"}


def test_time_counts_a_shared_prefix_once(project, monkeypatch):
    monkeypatch.setattr(estimate, "_cpu_rate", lambda _: 1e9)
    rules, seconds = "Read the order, and say how many cups it asks for. " * 4, []
    for prompt in (rules + "{} teas", "{} teas " + rules):
        project.write(
            "data/rows.jsonl", [{"prompt": prompt.format(n), "completion": "ok"} for n in range(16)]
        )
        project.recipe(train={"batch_size": 16}).build(asset="training_set")
        seconds.append(estimate.estimate(project.graph()).parts["steps"])
    assert seconds[0] < seconds[1] / 3


def estimated(project, *arguments):
    return json.loads(project.command("plan", *arguments, "--estimate", "--json"))


@pytest.fixture
def steady(monkeypatch):
    """A machine so slow that only arithmetic counts. Gives the times that it was measured."""
    timings = []
    monkeypatch.setattr(estimate, "_cpu_rate", lambda precision: timings.append(precision) or 1e6)
    return timings


def test_plan_of_a_sweep_of_200_gives_the_cost_of_all_that_are_left(project, in_process, steady):
    one = estimated(project.recipe(train={"steps": 2}))
    project.recipe(sweep={"train.seed": list(range(100)), "train.steps": [2, 6]})
    found = estimated(project)
    assert (found["runs"], found["steps"], found["tokens"]) == (200, 800, 400 * one["tokens"])
    assert found["parts"]["steps"] == pytest.approx(400 * one["parts"]["steps"])
    assert found["parts"]["the SVD pass"] == one["parts"]["the SVD pass"]
    assert found["memory_gb"] == one["memory_gb"]
    assert len(steady) == 2
    project.build("default-seed0-steps6")
    assert (
        "The sweep has 200 variants, and 199 to train.\nTraining them all takes 794 steps"
        in project.command("plan")
    )


@pytest.mark.parametrize(
    ("changes", "asset", "part"),
    [
        ({}, "svd_checkpoint", "the SVD pass"),
        (PAIRS | PLAIN, "reference_scores", "the reference's pass"),
    ],
)
def test_time_holds_a_pass_until_it_is_done(project, in_process, steady, changes, asset, part):
    project.recipe(**changes).build(asset="training_set")
    before = estimated(project)
    assert before["seconds"] == pytest.approx(sum(before["parts"].values()))
    assert f"for {part}" in project.command("plan")
    project.build(asset=asset)
    after = estimated(project)
    assert part not in after["parts"]
    assert before["seconds"] - after["seconds"] > before["parts"][part] > 0


def test_estimate_holds_the_arithmetic_of_steps_and_validation(project, in_process, steady):
    data = {"sources": ["bundled:forecasts.jsonl"], "validation": 60, "max_length": 64}
    project.recipe(adapter=None, data=data, train={"steps": 4, "validate_every": 2})
    project.build(asset="training_set")
    expected = estimated(project)["parts"]
    assert "Validation takes longer than the steps" in project.command("plan")
    attention = {  # torch counts only a GPU's.
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(
            q, k, v
        ),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda g, q, k, v, *_, **__: (
            sdpa_backward_flop_count(g, q, k, v)
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        project.build()
    operations = (expected["steps"] + expected["validation"]) * 1e6 * estimate._EFFICIENCY
    assert operations == pytest.approx(counter.get_total_flops(), rel=0.25)


def test_at_most_200_rows_are_validated(project):
    project.write(
        "data/a.jsonl", [{"prompt": f"Add 1 to {n}.", "completion": str(n + 1)} for n in range(6000)]
    )
    recipe = {"model": {"name": str(project.model)}, "data": {"sources": ["data"]}}
    project.write("recipes/default.yaml", json.dumps(recipe | {"train": {"steps": 10}}))
    assert project.build(asset="training_set").metrics["validation_rows"] == 200


def test_sampling_and_a_teacher_have_a_time_and_a_memory(project, steady):
    short, long = (estimated(prompted(project, GRPO | {"max_new_tokens": n})) for n in (8, 32))
    assert long["parts"]["sampling"] > short["parts"]["sampling"] > 0
    assert long["tokens"] - short["tokens"] == 8 * 4 * 3 * (32 - 8)
    teacher = tiny.save(project.path / "teacher", num_hidden_layers=8)
    alone = estimated(project.recipe(**PLAIN))
    taught = estimated(project.recipe(**PLAIN, objective={"type": "distill", "teacher": "teacher"}))
    weights = (teacher / "model.safetensors").stat().st_size / 1e9
    assert weights < taught["memory_gb"] - alone["memory_gb"] < weights + 0.01  # The rest is its activations.
    assert taught["parts"]["the teacher"] > taught["parts"]["steps"] == alone["parts"]["steps"]


def test_memory_holds_a_second_stream_unless_a_budget_is_set(project, steady):
    wide = tiny.save(project.path / "wide", hidden_size=128)

    def gb(**budget):
        train = {"batch_size": 200, **budget}
        return estimated(project.recipe(**PLAIN, model={"name": str(wide)}, train=train))["memory_gb"]

    assert gb(micro_batch_tokens=1024) < gb() == gb(micro_batch_tokens=2048)


@pytest.mark.parametrize("budget", [{"steps": 8}, {"steps": None, "epochs": 1}])
def test_batch_far_larger_than_the_data_is_refused_before_any_job(project, monkeypatch, budget):
    monkeypatch.setattr(LocalBackend, "run", lambda *_: pytest.fail("a job was started"))
    project.write("data/a.jsonl", ORDERS[:369])
    with pytest.raises(UserError, match="is 1,000,000, but there are only 369 examples"):
        project.recipe(train={"batch_size": 1000000, **budget}).build()
    assert "train.batch_size" in project.command("plan", status=1)


def test_batch_somewhat_larger_than_a_small_file_repeats_its_rows(project, in_process):
    project.write("data/a.jsonl", ORDERS[:3])
    result = project.recipe(**PLAIN, train={"batch_size": 48, "steps": 1}).build()
    assert result.metrics["tokens"] == 16 * sum(len(example["input_ids"]) for example in project.examples())
