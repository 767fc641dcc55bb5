"""Two halves of a step at once on a CPU, against plain transformers and against one stream."""

import threading
import time
from copy import deepcopy

import pytest
import torch

from lm_assets.models.batching import grouping
from lm_assets.models.hardware import costs
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.losses import cross_entropy as loss
from lm_assets.models.network import Network
from lm_assets.training import step
from lm_assets.training.objectives.reference import log_probabilities
from lm_assets.training.step import Step, add_gradients
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import assert_same_gradients, padded_loss, segments
from lm_assets_tests.models.test_prefix_trees import adapt, after_one_prompt
from lm_assets_tests.project import Project
from lm_assets_tests.training.test_loop import stop_at
from lm_assets_tests.training.test_preferences import assert_alike, preferring, weights

ROWS = segments(*((length, 5) for length in range(150, 250, 7)))
PAIRS = [segment for seed in range(4) for segment in after_one_prompt(120, [30, 40 + seed], seed)]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """And a tiny model is large enough."""
    monkeypatch.setattr(costs, "_LEAST_IN_STREAM", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def adapted(kind="llama", budget=None, lora=None, **config):
    plain = tiny.model(kind, "eager", **config)
    network = Network(model := deepcopy(plain), "fp32", 256, budget)
    adapt(plain, model, **lora or {})
    fuse(model.train())
    return network, plain


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("rows", [ROWS, PAIRS], ids=["whole", "trees"])
@pytest.mark.parametrize("kind", costs.PLAIN_TYPES)
def test_loss_and_gradients_are_those_of_plain_transformers(kind, rows, checkpointed):
    network, plain = adapted(kind)
    if checkpointed:
        network.memory.follow(None, True, print)
    (expected := padded_loss(plain, rows)).backward()
    work = Step.of(network, rows)
    assert work.batches.second_stream == len(work.batches) / 2
    assert (work.batches.computed_tokens < work.tokens) == (rows is PAIRS)
    assert float(add_gradients(network, work, 0)) == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(network.model, plain)
    assert torch.get_num_threads() == 2


def test_scores_come_back_in_the_order_of_their_rows():
    network, plain = adapted()
    expected = [-padded_loss(plain, [row]).item() * row.mask[1:].sum() for row in ROWS]
    assert log_probabilities(network, ROWS) == pytest.approx(expected, rel=1e-5)


def test_both_run_at_once_and_no_bit_depends_on_which_is_ahead(monkeypatch):
    (network, _), met, runs = adapted(), threading.Barrier(2, timeout=60), []
    work = Step.of(network, ROWS)
    assert len(work.batches) == 4
    for late in work.batches[:2], work.batches[2:]:

        def delayed(network, batch, share, late=late):
            met.wait()
            assert torch.get_num_threads() == 1
            time.sleep(0.2 * any(batch is own for own in late))
            return loss.chunked_loss(network, batch, share)

        monkeypatch.setattr(step, "chunked_loss", delayed)
        network.model.zero_grad()
        total = add_gradients(network, work, 0)
        runs.append([total, *(p.grad for p in network.model.parameters() if p.requires_grad)])
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("failing", [0, 3])
def test_an_error_in_either_leaves_no_gradient_and_no_stream_at_work(failing):
    (network, _), at_work = adapted(), []
    batches = Step.of(network, ROWS).batches

    def work(batch):
        if batch is batches[failing]:
            raise MemoryError
        at_work.append(batch)
        loss.chunked_loss(network, batch, 1)
        at_work.pop()

    with pytest.raises(MemoryError):
        network.streams.run(work, batches)
    assert not at_work
    assert all(parameter.grad is None for parameter in network.model.parameters())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "options",
    [
        {"budget": 1024},
        {"kind": "gpt2"},
        {"attention_dropout": 0.1},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
        {"lora": {"lora_dropout": 0.1}},
        {"lora": {"use_dora": True}},
    ],
    ids=str,
)
def test_a_set_budget_or_a_model_with_state_or_chance_keeps_to_one(options):
    assert not Step.of(adapted(**options)[0], ROWS).batches.second_stream


def test_a_trained_head_keeps_to_one_except_in_validation():
    network = Network(tiny.model("llama"), "fp32", 256, None)
    assert not Step.of(network, ROWS).batches.second_stream
    with torch.no_grad():
        assert network.micro_batches(ROWS, streams=True).second_stream


@pytest.mark.parametrize(
    ("rows", "computed", "allowed", "sizes"),
    [
        (segments(*[(100, 1)] * 8), 800, range(2000), [[400], [400]]),
        (segments(*[(100, 1)] * 8), 800, range(400), None),
        (segments(*[(100, 1)] * 8), 800, range(401, 2000), None),
        (segments((700, 1), (100, 1)), 800, range(2000), None),
        (segments((1500, 1), (1200, 1), (1000, 1), (400, 1)), 4100, range(2000), [[1500, 400], [1200, 1000]]),
        (after_one_prompt(1000, [50] * 16), 1800, range(2000), None),
        ([], 0, range(2000), None),
    ],
    ids=["even", "too large", "too small", "uneven", "long rows", "one trunk", "no rows"],
)
def test_a_step_is_halved_only_where_that_pays(rows, computed, allowed, sizes):
    listed = [[row] for row in rows]
    division = grouping.in_streams(listed, 1024, True, computed, allowed)
    found = division and [[grouping.group_tokens(listed, g, False) for g in own] for own in division.shares]
    assert found == sizes


@pytest.mark.slow
def test_a_stop_changes_no_bit_and_one_stream_only_rounding(project, tmp_path, in_process, monkeypatch):
    real, halved = grouping.in_streams, []
    monkeypatch.setattr(grouping, "in_streams", lambda *given: halved.append(real(*given)) or halved[-1])

    def named(name, **train):
        own = Project(tmp_path / name, project.model)
        return preferring(own, "dpo", train={"checkpoint_every": 2, **train})

    whole, stopped = named("whole").build(), named("stopped")
    assert sum(map(bool, halved)) >= 4
    assert_alike(named("one", micro_batch_tokens=1024).build(), whole)
    stop_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        stopped.build()
    resumed = stopped.build()
    assert resumed.metrics["resumed_from_step"] == 2
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
