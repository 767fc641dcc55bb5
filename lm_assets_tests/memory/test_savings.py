"""No way of saving memory changes a gradient, and each is taken only where it is needed."""

import weakref
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.eva.allocation import read_spectra
from lm_assets.models.eva.svd_pass import run_pass
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.memory import footprint
from lm_assets.models.memory.footprint import Savings
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Adapter, Eva
from lm_assets.training.out_of_memory import retrying
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import assert_same_gradients, padded_loss, segments, step_loss

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = segments((150, 120), (23, 9))
MEANS = [Savings(1), Savings(2), Savings(2, tiled=True), Savings(2, tiled=True, offloaded=True)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(footprint.TILE_TOKENS, "cpu", 40)


def saving(network, savings, log=lambda line: None):
    fixed = SimpleNamespace(savings=lambda tokens: savings, limit=1e9, footprint=SimpleNamespace())
    fixed.footprint.forward_peak = lambda *_: 0
    network.memory.follow(fixed, False, log)
    return network


def adapt(*models):
    for model in models:
        torch.manual_seed(1)
        get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("adapted", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2", "bloom", "qwen3_moe"])
def test_every_saving_gives_the_gradients_of_plain_peft(kind, adapted):
    plain = tiny.model(kind, "eager")
    network = Network(model := deepcopy(plain), "fp32", 256, 256)
    if adapted:
        adapt(plain, model)
        fuse(model)
    (expected := padded_loss(plain, ROWS)).backward()
    for savings in MEANS:
        model.zero_grad()
        assert step_loss(saving(network, savings), ROWS) == pytest.approx(expected.item(), abs=1e-5)
        assert_same_gradients(model, plain)


def test_recomputed_blocks_run_twice_and_an_mlp_in_tiles_never_has_the_whole_row():
    network, seen = Network(model := tiny.model("llama"), "fp32", 256, 256), [[], []]
    for layer, sizes in zip(model.model.layers, seen, strict=True):
        layer.mlp.up_proj.register_forward_hook(lambda _, inputs, __, to=sizes: to.append(inputs[0].shape[1]))
    step_loss(saving(network, Savings(1), (lines := []).append), ROWS)
    assert seen == [[192, 192], [192]]
    seen[0].clear()
    step_loss(saving(network, Savings(2, tiled=True), lines.append), ROWS)
    assert max(seen[0]) == 40
    assert lines == [
        "To fit 192 tokens at once in 1.0 GB: recomputing 1 of 2 blocks.",
        "To fit 192 tokens at once in 1.0 GB: recomputing all 2 blocks; the MLP and norms in tiles.",
    ]


def test_a_tile_draws_the_same_dropout_in_its_backward_pass():
    """A small step along the gradient must lower the loss that was computed, by as much as it says."""
    network = saving(Network(model := tiny.model("llama"), "fp32", 256, 256), Savings(2, tiled=True))
    torch.manual_seed(1)
    get_peft_model(model, LoraConfig(target_modules=["up_proj"], lora_dropout=0.5, init_lora_weights=False))
    model.train()
    before, trained = step_loss(network, ROWS), [p for p in model.parameters() if p.requires_grad]
    squared = sum(p.grad.square().sum() for p in trained)
    for weight in trained:
        weight.data -= 1e-3 / squared * weight.grad
    assert before - step_loss(network, ROWS) == pytest.approx(1e-3, rel=0.02)


@pytest.mark.parametrize("label_mask", [False, True])
def test_the_svd_pass_finds_the_same_spectra_in_tiles(tmp_path, label_mask):
    spectra = []
    for savings in (Savings(), Savings(2, tiled=True)):
        network = saving(Network(model := tiny.model("llama"), "fp32", 256, 256), savings)
        eva, examples = Eva(label_mask=label_mask), [[row] for row in ROWS]
        run_pass(network, target_layers(model, Adapter()), examples, eva, 8, tmp_path, lambda line: None)
        spectra.append(
            [n for entry in read_spectra(tmp_path) for n in (entry["tokens"], *entry["singular_values"])]
        )
    assert spectra[1] == pytest.approx(spectra[0], rel=1e-3)


def test_a_pass_that_runs_out_of_memory_on_one_row_takes_the_next_saving_and_frees_the_failed_attempt():
    network, lines, held = Network(model := tiny.model("llama"), "fp32", 256, 64), [], []

    def too_wide(_, inputs, output):
        if output.shape[1] > 100:
            held.append(weakref.ref(output))
            raise torch.OutOfMemoryError
        assert not any(reference() is not None for reference in held)

    expected = step_loss(network, ROWS[:1])
    model.model.layers[1].mlp.up_proj.register_forward_hook(too_wide)
    assert retrying(lambda: step_loss(network, ROWS[:1]), network, "it", lines.append) == pytest.approx(
        expected
    )
    assert lines == ["Memory ran out, so it is repeated with further savings."] * 2
    assert network.micro_batch_tokens == 64
