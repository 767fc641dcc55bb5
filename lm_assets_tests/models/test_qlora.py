"""A 4-bit base takes the fused path. The oracle is peft on bitsandbytes' own layers."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lm_assets.models import fallbacks
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.loading import load_model, load_plain
from lm_assets.models.network import Network
from lm_assets.training.step import Step
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import CPU, padded_loss, step_loss
from lm_assets_tests.models.test_prefix_trees import after_one_prompt

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("kind", "precision"), [("qwen2", "fp32"), ("gemma2", "fp32"), ("llama", "bf16")])
def test_fused_layers_in_a_prefix_tree_give_pefts_gradients(tmp_path, kind, precision):
    fallbacks.report_to(print)
    tiny.model(kind).bfloat16().save_pretrained(tmp_path)  # Both precisions then round it to the same codes.
    plain = load_model(tmp_path, torch.float32, CPU, "4bit")
    plain.set_attn_implementation("eager")
    model = load_model(tmp_path, torch.bfloat16 if precision == "bf16" else torch.float32, CPU, "4bit")
    network, rows = Network(model, precision, 256, 512), after_one_prompt(70, [9, 20, 5])
    for copy in (plain, model):
        torch.manual_seed(1)
        get_peft_model(copy, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    fuse(model)
    assert fallbacks.reasons() == {}
    assert all(
        "forward" in vars(part) for layer in model.model.layers for part in (layer.mlp, layer.self_attn)
    )
    assert Step.of(network, rows).batches.computed_tokens < 120

    (expected := padded_loss(plain, rows)).backward()
    assert step_loss(network, rows) == pytest.approx(
        expected.item(), rel=1e-2 if precision == "bf16" else 1e-6
    )
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        if exact.requires_grad:
            assert (ours.grad - exact.grad).norm() < (
                0.1 if precision == "bf16" else 1e-4
            ) * exact.grad.norm()


@torch.no_grad()
def test_a_width_that_is_no_multiple_of_a_block_is_rounded_as_any_other(tmp_path):
    """By NF4's definition, a weight becomes the nearest code times its block's largest weight."""
    (exact := tiny.model("llama", hidden_size=48, intermediate_size=80)).save_pretrained(tmp_path)
    model, plain = (
        load_model(tmp_path, torch.float32, CPU, "4bit"),
        load_plain(tmp_path, torch.float32, False, "4bit"),
    )
    codes = model.model.layers[0].mlp.up_proj.weight.quant_state.code
    for weight in (weight for weight in exact.model.layers.parameters() if weight.ndim == 2):
        scales = (blocks := weight.view(-1, 64)).abs().amax(1, keepdim=True)
        blocks.copy_(codes[((blocks / scales)[..., None] - codes).abs().argmin(-1)] * scales)
    ids = torch.arange(20)[None]
    for loaded in (model, plain):
        torch.testing.assert_close(loaded(ids).logits, exact(ids).logits, atol=1e-4, rtol=0)


def test_the_defaults_train_a_4_bit_base_with_no_slower_path(project, in_process):
    result = project.recipe(model={"quantize": "4bit"}, data={"validation": 8}).build()
    assert result.metrics["fallbacks"] == {}
    assert result.manifest["settings"]["adapter.eva.precondition"] is True
    assert result.metrics["val_loss"] < result.metrics["base_val_loss"]
