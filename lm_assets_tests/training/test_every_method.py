"""Every method, adapter type, initialisation and optimizer: learns, resumes exactly, and reloads."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from lm_assets.backends.local import LocalBackend
from lm_assets.training.loop import Loop
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, merged, reload_plainly, run_here

SMALL = tiny.CONFIGS["llama"]
TEXT = {"sources": ["bundled:forecasts.jsonl"], "max_length": 128}
QUIET = {"tracking": {"trackers": []}}
FOUR_BIT = {"quantize": "4bit"}
CASES = {
    "eva": {"extends": "eva", "data": {"max_length": 256}, "adapter": {"alpha": 8}},
    "okapi": {"extends": "okapi", "data": {"max_length": 256}, "train": {"warmup": 2}, **QUIET},
    "geitje": {"extends": "geitje", "data": TEXT, **QUIET},
    "chemlactica": {
        "extends": "chemlactica",
        "model": {"config": SMALL | {"model_type": "gemma", "head_dim": 16}},
        "data": {"sources": ["bundled:compounds.jsonl"], "max_length": 128},
    },
    "shared_llama": {
        "extends": "shared_llama",
        "model": {"config": SMALL},
        "data": TEXT,
        "train": {"warmup": 2},
        **QUIET,
    },
    "default": {"adapter": {"init": "default", "dropout": 0.1}, "train": {"gradient_checkpointing": True}},
    "gaussian": {"adapter": {"init": "gaussian", "targets": ["q_proj", "mlp.up_proj"]}},
    "olora": {"adapter": {"init": "olora"}},
    "pissa": {"adapter": {"init": "pissa", "alpha": 32}},
    "pissa_fast": {"adapter": {"init": "pissa", "niter": 4, "eva": {"redistribute": True}}},
    "rslora": {"adapter": {"type": "rslora", "alpha": 4}},
    "rslora_pissa": {"adapter": {"type": "rslora", "init": "pissa", "alpha": 4}},
    "dora": {"adapter": {"type": "dora"}},
    "dora_pissa": {"adapter": {"type": "dora", "init": "pissa"}},
    "adalora": {
        "adapter": {"type": "adalora", "rank": 4, "alpha": 64, "adalora": {"interval": 2, "final_steps": 3}}
    },
    "qlora": {"model": FOUR_BIT},
    "loftq": {"model": FOUR_BIT, "adapter": {"init": "loftq"}},
    "also_train": {"adapter": {"also_train": ["lm_head", "model.norm"]}},
    "added_tokens": {"model": {"add_tokens": ["latte |", "GO |"]}},
    "adamw_8bit": {"adapter": {"rank": 64, "init": "default"}, "train": {"optimizer": "adamw_8bit"}},
    "galore": {
        "adapter": None,
        "train": {"optimizer": "galore", "galore": {"rank": 8, "update_gap": 4, "scale": 1}},
    },
    "auto_rate": {"adapter": {"lora_plus": 2}, "train": {"learning_rate": "auto"}},
    "muon": {"train": {"optimizer": "muon"}},
    "muon_full": {"adapter": None, "train": {"optimizer": "muon"}},
    "keep_best": {"adapter": None, "train": {"validate_every": 2, "keep_best": True, "learning_rate": 0.02}},
    "gpt2": {"adapter": {"init": "pissa"}},
    "gpt2_eva": {},
    "bloom": {},
    "qwen2_added_tokens": {"model": {"add_tokens": ["latte |", "GO |"]}},
}
EVERY = pytest.mark.parametrize("case", CASES)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, llama):
    """For each case: an uninterrupted run with the logits it ended on, and one resumed from its step 7."""
    found, requests, folder = {}, {}, tmp_path_factory.mktemp("methods")
    real_run = Loop.run
    for case, changes in CASES.items():
        kind = case.partition("_")[0]
        model = tiny.save(folder / kind, kind) if kind in tiny.CONFIGS else llama
        settings = merged({"train": {"steps": 12, "checkpoint_every": 7, "keep_checkpoints": "all"}}, changes)
        project = Project(folder / f"{case}-project", model).recipe(**settings)
        held_out = [example for example in project.examples() if example["split"] == "validation"]
        entry = found[case] = {}

        def run(loop, entry=entry, ids=held_out[0]["input_ids"]):
            real_run(loop)
            with torch.no_grad(), loop.network.unpacked() as trained:
                entry.setdefault("logits", trained.eval()(input_ids=torch.tensor([ids])).logits[0, :, :64])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalBackend, "run", run_here)
            patch.setattr(Loop, "run", run)
            whole = project.build()
            entry["whole"] = SimpleNamespace(
                path=whole.path.rename(project.path / "whole"), metrics=whole.metrics
            )
            for last in project.path.glob(".lm_assets/runs/*/checkpoints/step-00000012"):
                shutil.rmtree(last)
            entry["resumed"] = project.build()
        quantized = changes.get("model") == FOUR_BIT
        requests[case] = {
            "folder": entry["whole"].path,
            "base": model,
            "quantized": quantized,
            "examples": held_out,
        }
    for case, scores in reload_plainly(folder, requests).items():
        found[case]["reloaded"] = scores
    return found


@EVERY
def test_loss_falls(runs, case):
    metrics = runs[case]["whole"].metrics
    assert metrics["val_loss"] < metrics["base_val_loss"] - 0.05


@EVERY
def test_reloads_on_the_untouched_base_without_lm_assets(runs, case):
    run = runs[case]
    torch.testing.assert_close(torch.tensor(run["reloaded"]["logits"]), run["logits"], atol=5e-5, rtol=0)
    assert run["reloaded"]["loss"] == pytest.approx(run["whole"].metrics["val_loss"], abs=1e-4)


@EVERY
def test_resumed_run_equals_an_uninterrupted_one(runs, case):
    whole, resumed = runs[case]["whole"], runs[case]["resumed"]
    (name,) = (path.name for path in whole.path.glob("*.safetensors"))
    assert resumed.metrics["resumed_from_step"] == 7
    assert (resumed.path / "losses.json").read_text() == (whole.path / "losses.json").read_text()
    torch.testing.assert_close(load_file(resumed.path / name), load_file(whole.path / name), atol=0, rtol=0)


def test_adalora_prunes_to_its_budget(runs):
    ranks = runs["adalora"]["whole"].metrics["ranks"].values()
    assert sum(ranks) == 14 * 4
    assert len(set(ranks)) > 1


@pytest.mark.parametrize(("case", "tables"), [("added_tokens", 1), ("qwen2_added_tokens", 2)])
def test_added_tokens_keep_their_ids_and_are_trained(runs, case, tables):
    added = runs[case]["reloaded"]["added"]
    weights = load_file(runs[case]["whole"].path / "adapter_model.safetensors")
    rows = [value for key, value in weights.items() if "trainable_tokens" in key]
    assert added["GO |"] == added["latte |"] + 1 >= 512
    assert len(rows) >= tables
    assert all((table[0] - table[1]).abs().max() > 1e-3 for table in rows)


def test_molecule_tags_are_single_tokens(runs):
    assert {"[START_SMILES]", "[/WEIGHT]"} <= runs["chemlactica"]["reloaded"]["added"].keys()
