"""Fused blocks give way to a model's own code, and to peft's switches."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lm_assets.inference.decoding_layers import decoding_layers
from lm_assets.models import fallbacks
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.kernels.fused_lora import Projections
from lm_assets.models.network import Network
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import (
    CPU,
    assert_same_gradients,
    padded_loss,
    segments,
    step_loss,
)


class LlamaMLP(type(tiny.model("llama").model.layers[0].mlp)):
    def forward(self, x):
        return 2 * super().forward(x)


def adapted(model):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


@torch.no_grad()
def logits(network):
    hidden, head = network.decode(lay_out(segments((20, 1)), True, CPU))
    return head(hidden[:20])


@pytest.mark.parametrize("change", ["class", "part"])
def test_block_that_only_looks_like_llamas_keeps_its_own_forward(change):
    fallbacks.report_to((said := []).append)
    model = tiny.model("llama")
    for layer in model.model.layers:
        if change == "class":
            layer.mlp.__class__ = LlamaMLP
        else:
            layer.mlp.act_fn = torch.nn.GELU()
    network = Network(model, "fp32", 64, None)
    adapted(model)
    expected = logits(network)
    fuse(model)
    torch.testing.assert_close(logits(network), expected, atol=1e-4, rtol=0)
    assert [line.partition(":")[0] for line in said] == ["No fusing"]
    assert "forward" in vars(model.model.layers[0].self_attn)


@pytest.mark.parametrize("kind", ["gemma", "gemma2", "gemma3_text", "gemma4_text"])
def test_gemmas_fused_blocks_give_pefts_gradients(kind):
    fallbacks.report_to(print)
    plain, rows = tiny.model(kind, "eager"), segments((23, 9), (40, 30))
    for name, weight in plain.named_parameters():
        if "norm" in name:
            weight.data.add_(0.3 * torch.randn_like(weight))
    network = Network(model := deepcopy(plain), "fp32", 64, None)
    adapted(plain), adapted(model)
    fuse(model)
    layer = model.model.layers[0]
    assert fallbacks.reasons() == {} and all("forward" in vars(m) for m in (layer.mlp, layer.input_layernorm))
    (expected := padded_loss(plain, rows)).backward()
    assert step_loss(network, rows) == pytest.approx(expected.item(), abs=1e-5)
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert not exact.requires_grad or (ours.grad - exact.grad).norm() < 1e-4 * exact.grad.norm()


@pytest.mark.parametrize(
    ("owner", "kernel"),
    [(elementwise, "norm_gradient"), (Projections, "input_grad"), (Projections, "low_rank_grad")],
)
def test_a_kernel_with_a_wrong_backward_pass_costs_speed_and_not_the_gradients(monkeypatch, owner, kernel):
    fallbacks.report_to((said := []).append)
    right = getattr(owner, kernel)
    monkeypatch.setattr(owner, kernel, lambda *arguments: 1.05 * right(*arguments))
    plain, rows = tiny.model("llama", "eager"), segments((23, 9), (40, 30))
    network = Network(model := deepcopy(plain), "fp32", 64, None)
    for copy in (plain, model):
        torch.manual_seed(1)
        get_peft_model(copy, LoraConfig(target_modules="all-linear"))  # Its B is zero, as in a new run.
    fuse(model)
    assert [line.partition(":")[0] for line in said] == ["No fusing"]
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours, theirs) and ours.grad is None
        if ours.requires_grad:
            ours.data.add_(noise := 0.1 * torch.randn_like(ours)), theirs.data.add_(noise)
    padded_loss(plain, rows).backward()
    step_loss(network, rows)
    assert_same_gradients(model, plain)


def test_disabling_or_merging_the_adapter_reaches_the_fused_layers():
    fallbacks.report_to(print)
    network = Network(model := tiny.model("llama"), "fp32", 64, None)
    untouched, peft = logits(network), adapted(model)
    fuse(model)
    changed = logits(network)
    assert fallbacks.reasons() == {}
    assert (changed - untouched).abs().max() > 0.1
    with peft.disable_adapter():
        torch.testing.assert_close(logits(network), untouched, atol=1e-4, rtol=0)
    assert torch.equal(logits(network), changed)
    peft.merge_adapter()
    torch.testing.assert_close(logits(network), changed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [3, 80])
@torch.no_grad()
def test_decoding_layers_give_pefts_logits_and_then_give_way(tokens):
    network = Network(model := tiny.model("qwen2"), "fp32", 128, None)
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.normal_()
    peft, ids = adapted(model), torch.arange(tokens)[None]
    with network.unpacked():
        expected = peft(ids).logits
        with peft.disable_adapter():
            untouched = peft(ids).logits
    fuse(model)
    fused = {module: vars(module).get("forward") for module in model.modules()}
    with network.unpacked():
        with decoding_layers(network):
            torch.testing.assert_close(peft(ids).logits, expected, atol=1e-4, rtol=0)
        with peft.disable_adapter(), decoding_layers(network):
            torch.testing.assert_close(peft(ids).logits, untouched, atol=1e-4, rtol=0)
    assert fused == {module: vars(module).get("forward") for module in model.modules()}


@torch.no_grad()
def test_decoding_layers_in_bf16_are_close_to_pefts_logits_in_fp32():
    exact = tiny.model("qwen2")
    for layer in exact.model.layers:
        layer.self_attn.q_proj.bias.normal_()
    network, ids = Network(deepcopy(exact.bfloat16()), "bf16", 128, None), torch.arange(20)[None]
    untouched = exact.float()(ids).logits
    expected, peft = adapted(exact)(ids).logits, adapted(network.model)
    fuse(network.model)
    with network.unpacked(), decoding_layers(network):
        error = (peft(ids).logits - expected).norm()
    assert error < 0.02 * expected.norm()
    assert error < 0.1 * (untouched - expected).norm()
