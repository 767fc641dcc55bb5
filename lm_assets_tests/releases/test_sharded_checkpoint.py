"""A checkpoint of format 2 in parts.

a696519 trained the archive's recipe on two sharded processes. The result's weights and losses were then moved
to `unbroken/`, and all checkpoints but that of step 2 were removed.
"""

import json

import pytest
import torch
from safetensors.torch import load_file

from lm_assets import api
from lm_assets.backends.local import LocalBackend
from lm_assets_tests.project import losses, run_here
from lm_assets_tests.releases.frozen import unpack


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "in one process"])
def test_it_resumes_and_ends_as_the_release_did(tmp_path, monkeypatch, sharded):
    project = unpack("a696519_sharded", tmp_path)
    assert list(project.path.glob(".lm_assets/runs/*/checkpoints/*/optimizer.1.pt"))
    (run,) = project.path.glob(".lm_assets/runs/*")
    alone = [] if sharded else ["--set", "train.processes=1", "--set", "train.sharding=none"]
    if not sharded:
        monkeypatch.setattr(LocalBackend, "run", run_here)
    project.command("resume", run.name, *alone)
    result, unbroken = api.load("trained_model", project=project.path), project.path / "unbroken"
    assert result.metrics["resumed_from_step"] == 2
    expected = json.loads((unbroken / "losses.json").read_text())["train"]
    assert losses(result)["train"] == pytest.approx(expected, abs=1e-5)
    ours, theirs = (load_file(*folder.glob("*.safetensors")) for folder in (result.path, unbroken))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
