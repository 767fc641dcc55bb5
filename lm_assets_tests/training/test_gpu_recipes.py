"""Whole recipes on a GPU. Unlike `test_gpu.py`, these need the project installed."""

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("lm_assets_tests.project", reason="needs lm_assets and its dependencies installed")

from lm_assets.backends.local import LocalBackend
from lm_assets.reports.estimate import estimate
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, losses, merged, reload_plainly, run_here
from lm_assets_tests.training.test_every_method import CASES, FOUR_BIT

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
TRAIN = {"steps": 12, "checkpoint_every": 1, "precision": "auto"}


class Stop(Exception):
    pass


@pytest.mark.parametrize("case", CASES)
def test_cuda_method_learns_resumes_and_reloads_on_a_cpu(tmp_path, monkeypatch, case):
    if "4bit" in str(CASES[case]) or case == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    if case == "galore":
        pytest.importorskip("galore_torch")
    kind, real_save = case.partition("_")[0], Checkpoints.save
    model = tiny.save(tmp_path / "base", kind if kind in tiny.CONFIGS else "llama")
    settings = merged({"train": TRAIN}, CASES[case])
    first, second = (Project(tmp_path / name, model).recipe(**settings) for name in "ab")

    def save(checkpoints, step, *rest):
        real_save(checkpoints, step, *rest)
        if step == 7:
            raise Stop

    monkeypatch.setattr(LocalBackend, "run", run_here)
    whole = first.build()
    monkeypatch.setattr(Checkpoints, "save", save)
    with pytest.raises(Stop):
        second.build()
    resumed = second.build()
    request = {
        "folder": whole.path,
        "base": model,
        "quantized": settings.get("model") == FOUR_BIT,
        "examples": [example for example in first.examples() if example["split"] == "validation"],
    }
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    reloaded = reload_plainly(tmp_path, {case: request})[case]

    assert torch.cuda.get_device_name() in whole.metrics["device"]
    assert whole.metrics["val_loss"] < whole.metrics["base_val_loss"] - 0.05
    assert reloaded["loss"] == pytest.approx(whole.metrics["val_loss"], rel=2e-3)
    assert resumed.metrics["resumed_from_step"] == 7
    assert losses(resumed) == losses(whole)
    (name,) = (path.name for path in whole.path.glob("*.safetensors"))
    torch.testing.assert_close(load_file(resumed.path / name), load_file(whole.path / name), atol=0, rtol=0)


def test_cuda_command_trains_and_scores_in_workers(tmp_path):
    project = Project(tmp_path / "project", tiny.save(tmp_path / "base")).recipe(train=TRAIN)
    expected = estimate(project.graph())
    project.materialize("evaluation")
    trained = project.manifest("lora_adapter")["metrics"]
    scored = project.manifest("evaluation")["metrics"]["results"]["validation"]["scores"]["loss"]

    assert expected.fits and expected.device_memory_gb == torch.cuda.mem_get_info()[1] / 1e9
    assert (trained["device"], trained["precision"]) == (f"1 x {torch.cuda.get_device_name()}", "bf16")
    assert scored["trained"]["value"] == pytest.approx(trained["val_loss"], rel=2e-3)
    assert scored["base"]["value"] == pytest.approx(trained["base_val_loss"], rel=2e-3)
