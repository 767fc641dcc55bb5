"""fp16 with loss scaling, which a CPU computes as a GPU does."""

import pytest
import torch
from safetensors.torch import load_file

from lm_assets.errors import UserError
from lm_assets.training import loop, loss_scale
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets_tests.project import losses
from lm_assets_tests.training.test_loop import checkpoints, stop_at

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN, NO_VALIDATION = {"init": "default"}, {"validation": 0}


@pytest.fixture
def reported(monkeypatch):
    """What trackers are told of each step."""
    steps = []
    monkeypatch.setattr(loop.Trackers, "report", lambda _, values, step: steps.append(values))
    return steps


def weights(result):
    (path,) = result.path.glob("*.safetensors")
    return load_file(path)


@pytest.mark.parametrize("adapter", [{}, None, {"type": "adalora"}], ids=str)
def test_losses_and_gradient_norms_are_those_of_fp32(project, reported, adapter):
    for precision in ("fp32", "fp16"):
        train = {"precision": precision, "steps": 5, "learning_rate": 1e-3}
        result = project.recipe(adapter=adapter, data=NO_VALIDATION, train=train).build()
    for key, tolerance in (("train/loss", 2e-3), ("train/gradient_norm", 3e-2)):
        figures = [step[key] for step in reported]
        assert figures[5:] == pytest.approx(figures[:5], rel=tolerance)
    assert ["train/loss_scale" in step for step in reported] == [False] * 5 + [True] * 5
    assert {weight.dtype for weight in weights(result).values()} == {torch.float32}


def test_a_step_that_overflows_is_repeated_and_not_skipped(project, reported, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**24)
    train = {"precision": "fp16", "steps": 1}
    repeated = project.recipe(adapter=PLAIN, data=NO_VALIDATION, train=train).build()
    scale = reported[0]["train/loss_scale"]
    assert 1 < scale < 2**24
    monkeypatch.setattr(loss_scale, "FIRST", scale)
    direct = project.recipe(adapter=PLAIN, data=NO_VALIDATION, train=train | {"warmup": 1}).build()
    assert direct.fingerprint != repeated.fingerprint
    torch.testing.assert_close(weights(repeated), weights(direct), atol=0, rtol=0)
    assert all(weight.any() for weight in weights(repeated).values())


def test_a_resumed_run_has_the_scales_and_weights_of_an_unbroken_one(project, reported, monkeypatch):
    monkeypatch.setattr(loss_scale, "STEPS_TO_GROW", 3)
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**8)
    project.recipe(adapter=PLAIN, data=NO_VALIDATION, train={"precision": "fp16", "checkpoint_every": 4})
    unbroken = project.build()
    expected = weights(unbroken), losses(unbroken)
    unbroken.path.rename(project.path / "unbroken")
    stop_at(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        project.build()
    state = Checkpoints(checkpoints(project)[0].parent.parent).latest(print)[0]
    assert (state["loss_scale"], state["steps_at_scale"]) == (512, 1)
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 4
    assert [step["train/loss_scale"] for step in reported] == ([256] * 3 + [512] * 3 + [1024] * 2) * 2
    torch.testing.assert_close((weights(resumed), losses(resumed)), expected, atol=0, rtol=0)


def test_gradients_that_overflow_at_any_scale_stop_the_run(project, monkeypatch):
    real = loop.add_gradients

    def poisoned(network, *rest, **options):
        loss = real(network, *rest, **options)
        next(p for p in network.model.parameters() if p.requires_grad).grad.fill_(torch.inf)
        return loss

    monkeypatch.setattr(loop, "add_gradients", poisoned)
    with pytest.raises(UserError, match=r"Step 1 .* gradient norm of inf.*`train.precision: fp32`"):
        project.recipe(adapter=PLAIN, data=NO_VALIDATION, train={"precision": "fp16"}).build()
