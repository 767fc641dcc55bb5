import sys
from copy import deepcopy
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching import grouping
from lm_assets.models.batching.batches import count_targets, lay_out
from lm_assets.models.kernels import attention
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network
from lm_assets.models.router_loss import RouterLoss
from lm_assets.training.objectives.reference import log_probabilities
from lm_assets.training.step import Step, add_gradients
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import CPU, DEVICES, assert_same_gradients, padded_loss


def random_tree(seed, count=8, longest=30):
    """Each sequence leaves an earlier one at any place. One is there twice, and one ends inside another."""
    chance = np.random.RandomState(seed)
    sequences = [chance.randint(0, tiny.VOCABULARY, longest) for _ in range(2)]
    while len(sequences) < count - 2:
        parent = sequences[chance.randint(len(sequences))]
        own = chance.randint(0, tiny.VOCABULARY, chance.randint(1, longest))
        sequences.append(np.concatenate([parent[: chance.randint(1, len(parent) + 1)], own]))
    sequences += [sequences[2], sequences[3][:-1]]
    return [Segment(sequences[at], chance.rand(len(sequences[at])) < 0.7) for at in chance.permutation(count)]


def after_one_prompt(prompt, answers, seed=0):
    chance = np.random.RandomState(seed)
    start = chance.randint(0, tiny.VOCABULARY, prompt)
    sequences = [np.concatenate([start, [at], chance.randint(0, 99, n - 1)]) for at, n in enumerate(answers)]
    return [Segment(ids, np.arange(len(ids)) >= prompt) for ids in sequences]


def prefixes(segments):
    return len({tuple(s.ids[: end + 1]) for s in segments for end in range(len(s.ids))})


def backward(network, rows):
    batches, targets = network.micro_batches(rows), count_targets(rows)
    network.model.train()
    return sum(chunked_loss(network, batch, targets).total.item() for batch in batches) / targets, batches


def adapt(*models, **options):
    for model in models:
        torch.manual_seed(1)
        get_peft_model(
            model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
        )


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("adapted", "checkpointed"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gpt2"])
def test_a_tree_gives_the_loss_and_gradients_of_plain_transformers(kind, adapted, checkpointed, device):
    """Three of these have a sliding window of 6, and Gemma 2 caps its scores."""
    plain = tiny.model(kind, "eager").to(device)
    network = Network(model := deepcopy(plain), "fp32", 256, 150)
    if adapted:
        adapt(plain, model)
        fuse(model)
    if checkpointed:
        network.memory.follow(None, True, print)
    wide = after_one_prompt(60, [3] * 12)  # Its keys are gathered again for the backward pass.
    for rows in (random_tree(len(kind) + adapted + 2 * checkpointed, 10), wide):
        plain.zero_grad()
        (expected := padded_loss(plain, rows)).backward()
        computed = []
        for network.sharing in (True, False):
            model.zero_grad()
            loss, batches = backward(network, rows)
            computed.append(batches.computed_tokens)
            assert loss == pytest.approx(expected.item(), abs=1e-5)
            assert_same_gradients(model, plain)
        assert computed[0] < 0.8 * computed[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_tree_in_bf16_is_close_to_fp32_and_the_same_each_time(kind, device):
    """On a GPU, this runs variable-length attention with more keys than queries."""
    plain = tiny.model(kind, max_position_embeddings=1024).to(device)
    network = Network(model := deepcopy(plain), "bf16", 1024, None)
    rows = random_tree(0, 6, 70) + after_one_prompt(520, [9, 20])
    (expected := padded_loss(plain, rows)).backward()
    runs = []
    for _ in range(2):
        model.zero_grad()
        loss, batches = backward(network, rows)
        runs.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert batches.computed_tokens == prefixes(rows)
    assert loss == pytest.approx(expected.item(), rel=0.002)
    assert torch.equal(*runs)
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < 0.06 * exact.grad.norm()


@pytest.mark.parametrize("budget", [500, 90])
def test_the_routers_loss_counts_a_shared_token_for_each_sequence(budget):
    plain, rows = tiny.model("qwen3_moe", "eager"), random_tree(2) + after_one_prompt(40, [3, 4, 5])
    network = Network(model := deepcopy(plain), "fp32", 128, budget)
    network.router_loss = RouterLoss(0.5, top_k=2)
    model.train()
    add_gradients(network, Step.of(network, rows), 0)
    real = pad_sequence([torch.ones(len(row.ids), dtype=torch.long) for row in rows], True)
    ids = pad_sequence([torch.tensor(row.ids) for row in rows], True)
    balance = plain(input_ids=ids, attention_mask=real, output_router_logits=True).aux_loss
    (padded_loss(plain, rows) + 0.5 * balance).backward()
    assert network.micro_batches(rows).computed_tokens < 0.8 * real.sum()
    assert network.router_loss.last.item() == pytest.approx(balance.item(), abs=1e-5)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_no_loss_depends_on_another_rows_tokens(kind):
    plain, rows = tiny.model(kind, "eager"), random_tree(3, 10)
    network = Network(deepcopy(plain), "fp32", 256, None)
    alone = [padded_loss(plain, [row]).item() * count_targets([row]) for row in rows]
    assert [-score for score in log_probabilities(network, rows)] == pytest.approx(alone, rel=1e-5)

    batch, embedded = lay_out(rows, True, CPU, tree=True), []
    embedding = network.model.get_input_embeddings()
    embedding.requires_grad_(True).register_forward_hook(lambda _, __, output: embedded.append(output))
    with torch.enable_grad():
        hidden, _ = network.decode(batch)
        for row, path in zip(rows, batch.real.split([len(row.ids) for row in rows]), strict=True):
            (gradient,) = torch.autograd.grad(hidden[path].sin().sum(), embedded[0], retain_graph=True)
            reached = gradient[0].any(1).nonzero()[:, 0]
            assert batch.inputs["input_ids"][0, reached].tolist() == row.ids.tolist()


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_rows_stay_whole_and_list_their_own_targets(kind):
    network = Network(tiny.model(kind), "fp32", 256, 100)
    for seed in range(20):
        tree, processes = random_tree(seed, 12), 1 + seed % 3
        rows = [tree[:3], tree[3:5], *(after_one_prompt(25, [4, 9], seed + at) for at in range(2)), *tree[5:]]
        listed, seen, computed = [row if isinstance(row, list) else [row] for row in rows], [], 0
        for rank in range(processes):
            network.group = SimpleNamespace(process_rank=rank, world_size=processes)
            for batch in (batches := network.micro_batches(rows)):
                assert batch.sequences == [
                    (at, place) for at in batch.rows for place in range(len(listed[at]))
                ]
                segments = [listed[at][place] for at, place in batch.sequences]
                ids = batch.inputs["input_ids"].flatten()
                parts = (part.split(batch.target_counts) for part in (batch.labels, ids[batch.predicting]))
                for segment, labels, before in zip(segments, *parts, strict=True):
                    assert labels.tolist() == segment.ids[1:][segment.mask[1:]].tolist()
                    assert before.tolist() == segment.ids[:-1][segment.mask[1:]].tolist()
                whole = sum(len(segment.ids) for segment in segments)
                assert batch.computed_tokens == (prefixes(segments) if network.packed else whole)
                assert batch.examples == 1 or (batch.computed_tokens if network.packed else len(ids)) <= 100
                seen += batch.rows
                computed += batch.computed_tokens
        assert sorted(seen) == list(range(len(rows)))
        assert batches.computed_tokens == computed


def test_a_templates_opening_is_not_worth_a_tree():
    network, rows = Network(tiny.model("llama"), "fp32", 256, None), after_one_prompt(30, range(100, 228, 8))
    batches, whole = network.micro_batches(rows), network.micro_batches(rows, share=False)
    assert batches.computed_tokens == sum(len(row.ids) for row in rows)
    assert [batch.rows for batch in batches] == [batch.rows for batch in whole]
    assert not any(batch.inputs["boundaries"].paths for batch in batches)


@pytest.mark.parametrize(("budget", "computed"), [(None, [2320]), (2160, [2160, 2160]), (1024, [2020] * 16)])
def test_a_long_prefix_is_outside_only_the_cpus_default_budget(budget, computed):
    batches = Network(tiny.model("llama"), "fp32", 256, budget).micro_batches(
        after_one_prompt(2000, [20] * 16)
    )
    assert [batch.computed_tokens for batch in batches] == computed


def test_processes_get_like_shares_of_a_tree():
    rows = [[row] for seed in range(4) for row in after_one_prompt(100, [10] * 4, seed)]
    division = grouping.in_trees(rows, 1000, 2, free_trunk=False)
    assert [[len(group) for group in share] for share in division.shares] == [[8], [8]]
    assert division.computed_tokens == 4 * 140


def test_a_wide_tree_keeps_no_copy_of_its_keys_for_each_branch():
    boundaries = lay_out(after_one_prompt(200, [2] * 60), True, CPU, tree=True).inputs["boundaries"]
    parts, kept = torch.randn(3, 1, 2, 320, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        attention.packed_attention(None, *parts, None, boundaries=boundaries)
    assert sum(kept) == parts.numel()


def test_a_model_that_reads_its_neighbours_runs_each_sequence_whole():
    """It mixes in the token before, but not across the start of an example, so it can be packed."""
    model, rows = tiny.model("llama"), after_one_prompt(70, [5, 6])

    def shift(_, args, options, output):
        return output + 1e-4 * args[0].roll(1, 1) * (options["position_ids"] > 0)[..., None]

    model.model.layers[0].register_forward_hook(shift, with_kwargs=True)
    network = Network(model, "fp32", 256, None)
    assert network.packed
    assert network.micro_batches(rows).computed_tokens == 151


@pytest.mark.parametrize(
    ("kind", "config", "adapter", "expected"),
    [
        ("llama", {}, 0.0, False),
        ("llama", {}, 0.1, True),
        ("llama", {"attention_dropout": 0.1}, 0.0, True),
        ("mixtral", {"router_jitter_noise": 0.1}, None, True),
    ],
)
def test_dropout_is_noticed_and_the_random_state_kept(kind, config, adapter, expected):
    network = Network(model := tiny.model(kind, **config), "fp32", 64, None)
    if adapter is not None:
        adapt(model, lora_dropout=adapter)
        fuse(model)
    state = torch.get_rng_state()
    assert network.uses_dropout() == expected
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training


def documented_kernel(query, key, value, query_edges, key_edges, most_queries, most_keys, scale, window_size):
    """Flash attention 2, whose mask is aligned to the bottom right corner."""
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert (query_edges[-1], key_edges[-1]) == (len(query), len(key))
    assert (most_queries, most_keys) == (query_edges.diff().max(), key_edges.diff().max())
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    outputs, (left, right) = [], window_size
    for (a, b), (c, d) in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
        behind = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
        blocked = (behind < -right) | ((behind > left) & (left >= 0))
        scores = torch.einsum("qhw,khw->hqk", query[a:b], key[c:d]) * scale
        outputs.append(
            torch.einsum("hqk,khw->qhw", scores.masked_fill(blocked, -torch.inf).softmax(2), value[c:d])
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("flash", [False, True], ids=["torch", "flash-attn"])
def test_the_gpu_kernel_is_given_each_branchs_ancestors(flash, window, monkeypatch):
    def flash_attn_varlen_func(*args, window_size, softcap, deterministic):
        return documented_kernel(*args[:7], args[8], window_size)

    monkeypatch.setitem(
        sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    )
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", documented_kernel)
    monkeypatch.setattr(attention, "_grouping", dict)
    monkeypatch.setattr(attention, "_has_flash", lambda: flash)
    monkeypatch.setattr(attention, "_runs_flash", lambda _: True)
    monkeypatch.setattr(attention, "_one_piece", None)
    rows = random_tree(5)
    batch, chance = lay_out(rows, True, CPU, tree=True), torch.Generator().manual_seed(0)
    length = batch.inputs["input_ids"].numel()
    parts = [torch.randn(1, n, length, 8, generator=chance).double().requires_grad_() for n in (4, 2, 2)]

    mixed, _ = attention.packed_attention(
        None, *parts, None, boundaries=batch.inputs["boundaries"], sliding_window=window
    )
    expected = []
    for path in batch.real.split([len(row.ids) for row in rows]):
        seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or length))
        own = (part[:, :, path] for part in parts)
        expected.append(torch.nn.functional.scaled_dot_product_attention(*own, seen, enable_gqa=True))
    ours, exact = mixed[0, batch.real], torch.cat(expected, 2)[0].transpose(0, 1)
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), parts) for x in (ours, exact)))
