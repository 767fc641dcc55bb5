"""A checkpoint of format 2 in parts.

a696519 trained the archive's recipe on two sharded processes. The result's weights and losses were then moved
to `unbroken/`, and all checkpoints but that of step 2 were removed.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lm_assets.backends.local import LocalBackend
from lm_assets_tests.project import Project, losses, run_here


@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "in one process"])
def test_it_resumes_and_ends_as_the_release_did(tmp_path, monkeypatch, sharded):
    project = Project(tmp_path / "project", tmp_path / "project/model")
    with tarfile.open(Path(__file__).with_name("a696519_sharded.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert list(project.path.glob(".lm_assets/runs/*/checkpoints/*/optimizer.1.pt"))
    if not sharded:
        monkeypatch.setattr(LocalBackend, "run", run_here)
        recipe = json.loads((project.path / "recipes/default.yaml").read_text())
        recipe["train"] |= {"processes": 1, "sharding": "none"}
        project.write("recipes/default.yaml", json.dumps(recipe))
    result, unbroken = project.build(), project.path / "unbroken"
    assert result.metrics["resumed_from_step"] == 2
    expected = json.loads((unbroken / "losses.json").read_text())["train"]
    assert losses(result)["train"] == pytest.approx(expected, abs=1e-5)
    ours, theirs = (load_file(*folder.glob("*.safetensors")) for folder in (result.path, unbroken))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
