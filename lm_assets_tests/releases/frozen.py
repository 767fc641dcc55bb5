"""The projects that released versions made, by `scripts/freeze_release.py`."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lm_assets_tests.project import Project


def unpack(name, folder):
    project = Project(folder / "project", folder / "project/model")
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return project


def delete_sources(project):
    """All that a user wrote, or downloaded."""
    for name in ("recipes", "data", "model"):
        shutil.rmtree(project.path / name)
    for name in ("own.jinja", "rewards.py"):
        (project.path / name).unlink(missing_ok=True)


def models(project):
    """Each recipe's, by the links alone."""
    links = (
        link
        for asset in ("lora_adapter", "trained_model")
        for link in project.path.glob(f"outputs/*/{asset}")
    )
    return {link.parent.name: link.resolve().name for link in links}


def stopped_runs(project):
    """Each one's fingerprint, by its recipe."""
    entries = json.loads(project.command("status", "--json"))["assets"]
    return {entry["recipe"]: entry["fingerprint"] for entry in entries if entry["state"] == "stopped"}


def last_line(project, *arguments):
    return json.loads(project.command(*arguments, "--json").splitlines()[-1])


def assert_ends_as_released(ours, theirs):
    """Another kind of CPU rounds otherwise."""
    curves = [json.loads((folder / "losses.json").read_text())["train"] for folder in (ours, theirs)]
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)
    weights = [load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)
    if (template := theirs / "chat_template.jinja").exists():
        assert (ours / template.name).read_text() == template.read_text()
