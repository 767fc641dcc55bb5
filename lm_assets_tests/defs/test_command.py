"""The literal command, with real workers."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from lm_assets import api
from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.batches import count_targets
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.loading import load_model
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network
from lm_assets_tests.project import BIN, ORDERS, reload_plainly

pytestmark = pytest.mark.slow


@torch.no_grad()
def own_loss(base, folder, examples, precision):
    model = load_model(base, torch.bfloat16 if precision == "bf16" else torch.float32, torch.device("cpu"))
    network = Network(model, precision, 512, None)
    fuse(PeftModel.from_pretrained(model, folder))
    segments = [Segment(np.array(row["input_ids"]), np.array(row["loss_mask"], bool)) for row in examples]
    total = sum(chunked_loss(network, batch).total for batch in network.micro_batches(segments))
    return float(total) / count_targets(segments)


def test_built_in_default_learns_with_a_real_model(project, tmp_path):
    output = project.materialize().stdout
    metrics = api.load("lora_adapter", project=project.path).metrics
    folder = project.path / "outputs/default/lora_adapter"
    assert metrics["val_loss"] < 0.1 < 2 < metrics["base_val_loss"]
    assert metrics["held_out"]["before"] != metrics["held_out"]["after"] == metrics["held_out"]["reference"]
    assert f"{metrics['base_val_loss']:.4f} before, {metrics['val_loss']:.4f} after" in output
    assert output.strip().endswith(str(folder))

    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    held_out = [example for example in project.examples() if example["split"] == "validation"]
    scores = reload_plainly(
        tmp_path, {"it": {"folder": folder, "base": base, "quantized": False, "examples": held_out}}
    )
    # Over so few targets, bf16's rounding moves even peft's loss by 1%. So like is compared with like.
    weights = folder.with_name("base_weights")
    own = {kind: own_loss(weights, folder, held_out, kind) for kind in {"fp32", metrics["precision"]}}
    assert own["fp32"] == pytest.approx(scores["it"]["loss"], abs=1e-5)
    assert own[metrics["precision"]] == pytest.approx(metrics["val_loss"], abs=1e-3)

    shutil.rmtree(project.path / ".dagster")
    assert "nothing was trained" in project.materialize("lora_adapter", "-m", "lm_assets.definitions").stdout


def test_faults_are_plain_and_one_broken_recipe_leaves_the_others(project, monkeypatch):
    # Dagster echoes a run's output through `tail`, and on a busy machine ends it before it has echoed all.
    tail = project.write("slow/tail", "#!/bin/sh\nexec sleep 600\n")
    tail.chmod(0o755)
    monkeypatch.setenv("PATH", str(tail.parent), prepend=":")
    project.write("data/a.jsonl", [*ORDERS[:3], {"prompt": "x", "completion": ""}])
    project.recipe().recipe("typo", train={"step": 1}).recipe("good", data={"allow_bad_rows": 0.5})
    for selection, message in (
        ("typo/lora_adapter", "did you mean `train.steps`"),
        ("lora_adapter", "data/a.jsonl, row 4"),
    ):
        error = project.materialize(selection, status=1).stderr
        assert message in error
        assert re.findall(r'File ".*", line \d+', error) == []  # No frame of a traceback.
    unread = [BIN / "dagster", "asset", "materialize", "--select", "good/training_set"]
    with subprocess.Popen(unread, cwd=project.path, stdout=subprocess.PIPE) as command:
        command.stdout.close()  # As `| head` does.
        try:
            assert command.wait(900) == 0
        finally:
            command.kill()
    assert project.manifest("training_set", "good")["metrics"]["train_rows"] == 3


def test_dg_launches_assets_in_a_new_project(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    project.recipe().run("lm-assets", "init")
    project.run("dg", "launch", "--assets", "training_set")
    assert project.manifest("training_set")["metrics"]["train_rows"] == len(ORDERS) - 16


def test_text_is_tokenized_without_torch_to_the_ids_that_transformers_gives(project, monkeypatch):
    texts = [row["prompt"] for row in ORDERS[:5]]
    project.write("data/a.jsonl", [{"text": text} for text in texts])
    project.recipe(model={"name": "HuggingFaceTB/SmolLM2-135M"})
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {
        line.rpartition("|")[2].strip() for line in project.materialize("training_set").stderr.splitlines()
    }
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    assert "fastokens" in imported
    assert "torch._C" not in imported
    assert [token for example in project.examples() for token in example["input_ids"]] == [
        token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_token_id)
    ]
