"""Kernels with a right forward and a wrong backward pass are planted, and must not be trained with."""

from copy import deepcopy

import pytest
import torch

from lm_assets.models import fallbacks
from lm_assets.models.kernels import attention, gathering, recomputed_attention
from lm_assets.models.network import Network
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import assert_same_gradients, padded_loss
from lm_assets_tests.models.test_prefix_trees import after_one_prompt, backward
from lm_assets_tests.simulated_gpu import H100, T4, simulated
from lm_assets_tests.simulated_gpu.flash import FlashAttention

REASON = "the attention kernel failed a check of its gradients on this device"


@pytest.fixture
def log():
    fallbacks.report_to((lines := []).append)
    yield lines
    fallbacks.report_to(lambda line: None)


def assert_trains_as_plain_transformers(network, plain):
    rows = after_one_prompt(70, [5, 9, 3])
    backward(network, rows)
    padded_loss(plain, rows).backward()
    assert_same_gradients(network.model, plain)


@pytest.mark.parametrize("spoiled", range(3), ids=["queries", "keys", "values"])
def test_a_wrong_backward_pass_of_attention_is_not_used(monkeypatch, log, spoiled):
    def attend(*arguments, real=attention.scaled_dot_product_attention, **options):
        arguments = list(arguments)
        arguments[spoiled] = arguments[spoiled].detach() + 0.99 * (
            arguments[spoiled] - arguments[spoiled].detach()
        )
        return real(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    network = Network(deepcopy(plain := tiny.model("llama", "eager")), "fp32", 256, None)
    assert log == [f"No packing: {REASON}, so its batches are padded."]
    assert_trains_as_plain_transformers(network, plain)


@pytest.mark.parametrize("module", [gathering, recomputed_attention], ids=["narrow", "wide"])
def test_a_tree_whose_trunk_gets_one_branchs_gradient_is_not_used(monkeypatch, log, module):
    monkeypatch.setattr(module, "add_rows", torch.Tensor.__setitem__)
    network = Network(deepcopy(plain := tiny.model("llama", "eager")), "fp32", 256, None)
    assert network.packed and log == [f"No prefix trees: {REASON}."]
    assert_trains_as_plain_transformers(network, plain)


@pytest.mark.parametrize("fault", ["window", "too small", "not finite", "error"])
def test_a_wrong_backward_pass_of_flash_attention_is_not_used(monkeypatch, log, fault):
    def spoiled(*arguments, real=FlashAttention.backward, **options):
        if fault == "error":
            raise RuntimeError("no kernel image is available")
        query, key, value = real(
            *arguments, **options | ({"window_size_left": -1} if fault == "window" else {})
        )
        return query * {"too small": 0.9, "not finite": torch.nan}.get(fault, 1), key, value

    monkeypatch.setattr(FlashAttention, "backward", spoiled)
    with simulated(H100):
        assert not Network(tiny.model("mistral", sliding_window=4096).to("cuda"), "bf16", 256, None).packed
    assert log == [f"No packing: {REASON}, so its batches are padded."]


@pytest.mark.parametrize(("card", "precision"), [(H100, "bf16"), (T4, "fp16")], ids=["H100", "T4"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "qwen3_moe", "deepseek_v3"])
def test_rounding_raises_no_alarm_and_the_probes_leave_no_trace(log, kind, card, precision):
    model = tiny.model(kind)
    state = torch.get_rng_state()
    assert Network(deepcopy(model), precision, 64, None).sharing
    with simulated(card):
        assert Network(model.to("cuda"), precision, 64, None).sharing
    assert not log
    assert torch.equal(state, torch.get_rng_state())
    assert all(weight.grad is None for weight in model.parameters())
    assert not torch.are_deterministic_algorithms_enabled()
