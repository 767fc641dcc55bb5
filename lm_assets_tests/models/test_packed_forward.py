from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching import grouping
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.kernels import attention
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.loading import load_model
from lm_assets.models.network import Network
from lm_assets.training.step import Step, add_gradients
from lm_assets_tests import tiny

CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


def segments(*shapes):
    """From (length, targets) pairs."""
    chance = np.random.RandomState(1)
    return [
        Segment(chance.randint(0, tiny.VOCABULARY, n), np.arange(n) >= n - targets) for n, targets in shapes
    ]


def step_loss(network, examples):
    return add_gradients(network, Step.of(network, examples), 0).item()


def padded_loss(model, examples):
    ids = [torch.tensor(s.ids) for s in examples]
    labels = [torch.tensor(np.where(s.mask, s.ids, -100)) for s in examples]
    return model(
        input_ids=pad_sequence(ids, True).to(model.device),
        attention_mask=pad_sequence([torch.ones_like(row) for row in ids], True).to(model.device),
        labels=pad_sequence(labels, True, -100).to(model.device),
    ).loss


def assert_same_gradients(ours, plain):
    pairs = [(a, b) for a, b in zip(ours.parameters(), plain.parameters(), strict=True) if b.requires_grad]
    assert any(b.grad.abs().max() > 1e-3 for _, b in pairs)
    for a, b in pairs:
        torch.testing.assert_close(a.grad, b.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("adapted", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_step_equals_a_plain_padded_step(kind, adapted, device):
    plain = tiny.model(kind, "eager").to(device)
    model = deepcopy(plain)
    network = Network(model, "fp32", 256, 200)
    if adapted:
        for copy in (plain, model):
            torch.manual_seed(1)
            get_peft_model(
                copy, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
            )
        fuse(model)
    examples = segments((23, 9), (5, 1), (120, 110), (40, 40), (170, 160), (64, 30))

    loss = step_loss(network, examples)
    expected = padded_loss(plain, examples)
    expected.backward()

    assert network.packed == (kind != "bloom")
    assert Step.of(network, examples).tokens == 422
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_step_is_close_to_fp32(device):
    plain = tiny.model("llama", max_position_embeddings=1024).to(device)
    model, examples = deepcopy(plain), segments((23, 9), (70, 40), (200, 30), (600, 50))
    loss = step_loss(Network(model, "bf16", 1024, None), examples)
    expected = padded_loss(plain, examples)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=0.001)
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < 0.05 * exact.grad.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_uneven_ranks_and_layers_without_an_adapter(kind, precision, device):
    """As EVA leaves them. In bf16 on a GPU, this runs the compiled kernels and variable-length attention."""
    plain = tiny.model(kind, "eager").to(device, torch.bfloat16).float()
    model = deepcopy(plain)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    network = Network(model, precision, 256, 300)
    ranks = {"q_proj": 3, "v_proj": 13, "up_proj": 8, "0.mlp.down_proj": 1, "1.self_attn.o_proj": 5}
    for copy in (plain, model):
        get_peft_model(copy, LoraConfig(target_modules=list(ranks), rank_pattern=ranks, lora_alpha=2))
        torch.manual_seed(1)
        for parameter in copy.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.05)
    fuse(model)
    examples = segments((23, 9), (120, 110), (40, 40), (170, 160), (64, 30))

    loss, expected = step_loss(network, examples), padded_loss(plain, examples)
    expected.backward()

    assert loss == pytest.approx(expected.item(), rel=2e-3 if precision == "bf16" else 1e-6)
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        if exact.requires_grad:
            assert (ours.grad - exact.grad).norm() < (
                0.06 if precision == "bf16" else 1e-4
            ) * exact.grad.norm()


def test_a_loaded_model_keeps_its_fused_norms_and_takes_no_code_from_the_hub(tmp_path):
    model = load_model(tiny.save(tmp_path), torch.float32, CPU).requires_grad_(False)
    fuse(model)
    fused = model.model.norm.forward
    model.train().eval()
    assert model.model.norm.forward is fused
    assert not model.use_kernels


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([40, 30, 20, 10, 10, 10], [60, 60]),
        ([50, 50, 34, 33, 33], [100, 100]),  # Evened out, one would hold 116.
        ([150, 60, 30, 20, 10], [150, 60, 60]),
        ([], []),
    ],
)
def test_micro_batches_are_even_and_within_the_budget(lengths, sizes):
    rows = [[segment] for segment in segments(*[(length, 1) for length in lengths])]
    (groups,) = grouping.without_trees(rows, 100, 1, packed=True).shares
    assert [sum(lengths[index] for index in members) for members in groups] == sizes


def test_micro_batches_are_weighed_by_their_targets():
    plain = tiny.model("llama")
    model, examples = deepcopy(plain), segments((10, 1), (10, 9))
    network = Network(model, "fp32", 256, 10)
    one, nine = (padded_loss(plain, [example]).item() for example in examples)

    loss = step_loss(network, examples)
    padded_loss(plain, examples).backward()

    assert len(list(network.micro_batches(examples))) == 2
    assert loss == pytest.approx((one + 9 * nine) / 10, abs=1e-5)
    assert abs(loss - (one + nine) / 2) > 0.01
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("own_attention", ["eager", "sdpa"])
@torch.no_grad()
def test_packed_document_scores_the_same_as_alone(own_attention, use_cache):
    model = tiny.model("llama", own_attention, use_cache=use_cache)
    first, second = segments((3, 3), (2, 2))
    alone = model(torch.tensor(second.ids[None])).logits[0]
    network = Network(model, "fp32", 256, None)
    (batch,) = network.micro_batches([first, second])
    assert batch.inputs["position_ids"][0, :5].tolist() == [0, 1, 2, 0, 1]

    for extra in ({}, {"attention_mask": torch.ones_like(batch.inputs["input_ids"])}):
        batch.inputs.update(extra)
        hidden, head = network.decode(batch)
        torch.testing.assert_close(head(hidden[3:5]), alone, atol=1e-5, rtol=0)


def test_model_that_mixes_tokens_outside_attention_is_padded():
    model = tiny.model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 1e-4 * out.cumsum(1))
    assert not Network(model, "fp32", 256, None).packed


@pytest.mark.parametrize("packed", [True, False])
def test_eos_is_a_target_though_it_is_also_the_pad_token(packed):
    rows = [Segment(np.array(ids), np.ones(len(ids), bool)) for ids in ([5, 6, 0], [7, 0])]
    batch = lay_out(rows, packed, CPU)
    assert batch.labels.tolist() == [6, 0, 0]
    assert batch.inputs["input_ids"].flatten()[batch.predicting].tolist() == [5, 6, 7]


@pytest.mark.parametrize(("trained", "chunks"), [(False, [256] * 4 + [64]), (True, [1024, 64])])
def test_head_sees_only_target_positions_in_chunks(trained, chunks):
    model, seen = tiny.model("llama"), []
    model.lm_head.requires_grad_(trained)
    network = Network(model, "fp32", 256, 4000)
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    step_loss(network, segments(*[(200, 64)] * 17))
    assert seen == chunks


def test_gpu_kernel_is_given_each_example_boundary(monkeypatch):
    calls = []
    attention._grouping()  # It looks at the real kernel, once.
    monkeypatch.setattr(attention, "_has_flash", lambda: False)
    monkeypatch.setattr(
        "torch.nn.attention.varlen.varlen_attn",
        lambda *args, **options: calls.append((args, options)) or args[0],
    )
    boundaries = lay_out(segments((3, 1), (20, 1)), True, CPU).inputs["boundaries"]
    monkeypatch.setattr(attention, "_runs_flash", lambda _: True)
    parts = torch.zeros(3, 1, 2, 32, 8, dtype=torch.float16)
    attention.packed_attention(None, *parts, None, boundaries=boundaries, sliding_window=6)
    ((args, options),) = calls
    assert args[3].tolist() == args[4].tolist() == [0, 3, 23, 32]
    assert args[5:] == (20, 20)
    assert options["window_size"] == (5, 0)
