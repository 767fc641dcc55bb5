import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lm_assets.data.dataset.order import Budget
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Train
from lm_assets.training import loop
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.optim.schedule import learning_rate
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, losses

PLAIN = {"init": "default"}


def checkpoints(project):
    return sorted(project.path.glob(".lm_assets/runs/*/checkpoints/*"))


def stop_at(monkeypatch, last):
    real = Checkpoints.save

    def save(self, step, *rest):
        real(self, step, *rest)
        if step == last:
            monkeypatch.setattr(Checkpoints, "save", real)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save)


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    budget = Budget(Train(epochs=3, batch_size=4), 10, 100, 10)
    order = [index for step in range(1, budget.steps + 1) for index in budget.examples(step)]
    epochs = [order[:10], order[10:20], order[20:]]
    assert budget.steps == 8
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert Budget(Train(epochs=3, batch_size=4, drop_last=True), 10, 100, 10).steps == 7


def test_geitje_plans_the_published_steps_on_eight_devices(project, tmp_path):
    model = tiny.save(tmp_path / "mistral", "mistral", max_position_embeddings=32768)
    recipe = {
        "extends": "geitje",
        "model": {"name": str(model)},
        "data": {"sources": ["bundled:forecasts.jsonl"]},
    }
    project.write("recipes/default.yaml", json.dumps(recipe | {"train": {"processes": 8}}))
    assert "9,536 steps with 953 of warmup" in project.to_build()["trained_model"]
    train = project.graph().recipe.train
    budget = Budget(train, 10**6, 8192 * 10**6, 8192)
    assert (budget.interval(train.checkpoint_every), budget.interval(train.validate_every)) == (398, 199)


@pytest.mark.parametrize(
    ("schedule", "floor", "expected"),
    [
        ("linear", 0, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("constant", 0, [0.5, 1, 1, 1, 1, 1]),
        ("wsd", 0.1, [0.5, 1, 1, 1, 0.7, 0.4]),
        ("cosine", 0, [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
        ("cosine", 0.1, [0.5, 1, 1, 0.8682, 0.55, 0.2318]),
    ],
)
def test_schedules(schedule, floor, expected):
    train = Train(steps=6, warmup=2, decay=0.5, learning_rate=1, schedule=schedule, min_learning_rate=floor)
    budget = Budget(train, 10, 100, 10)
    assert [learning_rate(budget, step, 1) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_training_equals_a_hand_written_loop(project, in_process):
    project.write("data/a.jsonl", ORDERS[:6])
    train = {
        "steps": 3,
        "batch_size": 6,
        "schedule": "constant",
        "warmup": 0,
        "weight_decay": 0.1,
        "micro_batch_tokens": 90,
    }
    result = project.recipe(adapter=None, train=train).build()
    model, expected = tiny.model("llama"), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.005)
    rows = [
        (torch.tensor([e["input_ids"]]), torch.tensor([e["loss_mask"]]).bool()) for e in project.examples()
    ]
    for _ in range(3):
        loss = sum(model(ids, labels=ids.where(on, -100)).loss * on.sum() for ids, on in rows) / sum(
            on.sum() for _, on in rows
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(result)["train"] == pytest.approx(expected, abs=1e-4)
    assert result.metrics["tokens"] == 3 * sum(ids.numel() for ids, _ in rows)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\0" * path.stat().st_size)])
@pytest.mark.parametrize("name", ["state.json", "optimizer.pt"])
def test_damaged_checkpoint_is_passed_over(project, in_process, monkeypatch, name, damage):
    project.recipe(adapter=PLAIN, train={"steps": 10, "checkpoint_every": 4, "keep_checkpoints": 1})
    stop_at(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        project.build()
    assert not (project.path / "outputs/default/lora_adapter").exists()
    damage(checkpoints(project)[-1] / name)
    assert project.build().metrics["resumed_from_step"] == 4
    (kept,) = checkpoints(project)
    assert len(Checkpoints(kept.parent.parent).latest(print)[0]["losses"]) == 8


@pytest.mark.parametrize(("keep", "left"), [(0, 0), (3, 3), ("all", 4)])
def test_checkpoint_retention(project, in_process, keep, left):
    project.recipe(adapter=PLAIN, train={"checkpoint_every": 2, "keep_checkpoints": keep}).build()
    assert [path.name[-1] for path in checkpoints(project)] == list("2468")[4 - left :]


def test_non_finite_loss_is_never_applied(project, in_process, monkeypatch):
    real, loops = loop.add_gradients, []

    def poisoned(network, work, seed, step, **_):
        loops.append({name: p.clone() for name, p in network.model.named_parameters()})
        loops.append(network.model)
        return real(network, work, seed, step) * (math.nan if step == 3 else 1)

    monkeypatch.setattr(loop, "add_gradients", poisoned)
    with pytest.raises(UserError, match="Step 3 has a loss of nan"):
        project.recipe(adapter=PLAIN, train={"checkpoint_every": 1}).build()
    before, model = loops[-2:]
    assert all(torch.equal(before[name], p) for name, p in model.named_parameters())
    assert not all(torch.equal(loops[-4][name], p) for name, p in model.named_parameters())
    assert checkpoints(project)[-1].name.endswith("2")


def test_model_with_broken_weights_stops_with_a_message(project, in_process, tmp_path):
    broken = tiny.save(tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    weights["model.norm.weight"] = torch.full((64,), math.nan)
    save_file(
        {key: value.clone() for key, value in weights.items()}, broken / "model.safetensors", {"format": "pt"}
    )
    with pytest.raises(UserError, match="Step 1 has a loss of nan"):
        project.recipe(model={"name": str(broken)}, adapter=PLAIN).build()


def test_early_stopping_returns_the_best_weights(project, in_process):
    project.write("data/a.jsonl", ORDERS[:3])
    data = {"validation": ["bundled:forecasts.jsonl"], "max_length": 64}
    train = {"steps": 60, "validate_every": 2, "patience": 2, "keep_best": True}
    result = project.recipe(adapter=None, data=data, train=train).build()
    step, lowest = min(losses(result)["validation"][1:], key=lambda entry: entry[1])
    assert result.metrics["steps"] == step + 4 < 60
    assert result.metrics["val_loss"] == lowest
    assert result.metrics["val_perplexity"] == pytest.approx(math.exp(lowest))
    project.recipe(
        "next", model={"name": None, "recipe": "default"}, adapter=None, data=data, train={"steps": 1}
    )
    assert project.build("next").metrics["base_val_loss"] == pytest.approx(lowest, abs=1e-5)


def test_bf16_keeps_fp32_master_weights(project, in_process):
    result = project.recipe(
        adapter=None, train={"steps": 20, "learning_rate": 1e-4, "precision": "bf16"}
    ).build()
    weights = load_file(result.path / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert all((weight != 1).all() for name, weight in weights.items() if "norm" in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"adapter": {"type": "dora"}},
        {"adapter": {"type": "adalora", "alpha": 256}},
        {"model": {"add_tokens": ["GO |"]}},
        {"adapter": {"also_train": ["norm", "lm_head"], "dropout": 0.1}},
        {"model": {"quantize": "4bit"}, "adapter": {"init": "loftq"}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_learn_in_bf16_and_stay_fp32(project, in_process, changes):
    result = project.recipe(**changes, train={"precision": "bf16"}).build()
    assert result.metrics["val_loss"] < result.metrics["base_val_loss"] - 0.05
    assert {w.dtype for w in load_file(result.path / "adapter_model.safetensors").values()} == {torch.float32}


def test_loftq_starts_nearer_the_unquantized_model(project, in_process):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    adapter = {"init": "loftq", "rank": 8, "alpha": 32}
    result = project.recipe(
        model={"quantize": "4bit"}, adapter=adapter, train={"steps": 1, "learning_rate": 1e-12}
    ).build()
    name, saved = "model.layers.0.mlp.up_proj", load_file(result.path / "adapter_model.safetensors")
    exact = load_file(project.model / "model.safetensors")[f"{name}.weight"]
    lost = exact - dequantize_4bit(*quantize_4bit(exact, quant_type="nf4"))
    update = (
        4 * saved[f"base_model.model.{name}.lora_B.weight"] @ saved[f"base_model.model.{name}.lora_A.weight"]
    )
    assert torch.isclose((lost - update).norm(), torch.linalg.svdvals(lost)[8:].norm(), rtol=1e-3)
