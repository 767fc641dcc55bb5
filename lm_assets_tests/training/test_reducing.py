"""A step's gradient over several processes, against that of plain transformers in one."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as distributed

from lm_assets.data.dataset.index import Segment
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import rows_of
from lm_assets.models.losses import cross_entropy as loss
from lm_assets.training.optim import gradient_buckets
from lm_assets.training.step import Step
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import padded_loss, segments
from lm_assets_tests.training.forked import CPU, loop_of, together

# The processes get different numbers of micro-batches, and of chunks for the head.
UNEVEN = segments((100, 90), (40, 5), (90, 70), (10, 4), (8, 4))
RARE = int(UNEVEN[0].ids[0])


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(gradient_buckets, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(loss, "head_rows", lambda *_: 32)


def gradients(loop, rows):
    found = {}

    def keep(*_, **__):
        found.update({name: held.grad.clone() for name, held in loop.parameters.local.items()})

    with patch("lm_assets.training.loop.step_optimizer", keep):
        loop.apply(1, Step.of(loop.network, rows))
    return found


def plain_gradients(model, rows):
    model.zero_grad()
    padded_loss(model, rows).backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def with_rare_expert(kind):
    """A parameter that is in the graph only where a micro-batch has the token `RARE`."""
    model, seen = tiny.model(kind), {}
    mlp = model.model.layers[0].mlp
    mlp.expert = torch.nn.Parameter(torch.full((64,), 0.1))
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.update(at=ids[0] == RARE))
    mlp.register_forward_hook(
        lambda _, __, out: out + seen["at"][..., None] * mlp.expert if seen["at"].any() else out
    )
    return model


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize(("kind", "size"), [("llama", 2), ("qwen2", 3)], ids=["tied", "untied"])
def test_uneven_work_and_none_give_the_gradient_of_one_process(tmp_path, kind, size, sharded):
    steps = UNEVEN, UNEVEN[:1], UNEVEN[1:2], UNEVEN

    def work(group):
        settings = {"sharded": sharded, "micro_batch_tokens": 100, "max_grad_norm": 0}
        loop = loop_of(with_rare_expert(kind), group, tmp_path, **settings)
        return [gradients(loop, rows) for rows in steps]

    plain = with_rare_expert(kind)
    for rank, found in enumerate(together(size, work)):
        for rows, own in zip(steps, found, strict=True):
            expected = plain_gradients(plain, rows)
            assert bool(expected["model.layers.0.mlp.expert"].any()) == (rows[0] is UNEVEN[0])
            split = [name for name in expected if sharded and name != "model.norm.weight"]
            assert_close(own, expected | {name: rows_of(expected[name], rank, size) for name in split})
        torch.testing.assert_close(found[0], found[-1], atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma3"])
def test_an_adapter_trains_rows_of_a_sharded_embedding_and_head(tmp_path, kind):
    def work(group):
        settings = {"lora": True, "tokens": [RARE], "micro_batch_tokens": 100}
        loop = loop_of(tiny.model(kind), group, tmp_path, sharded=group.world_size > 1, **settings)
        return gradients(loop, UNEVEN)

    expected = work(ProcessGroup(CPU))
    assert any(own.any() for name, own in expected.items() if "trainable_tokens" in name)
    for found in together(2, work):
        assert_close(found, expected)


def test_a_trained_head_is_gathered_once_a_step(tmp_path):
    from torch.distributed.tensor import DTensor

    def work(group):
        loop = loop_of(tiny.model("qwen2"), group, tmp_path, sharded=True, micro_batch_tokens=100)
        with patch.object(DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor) as gathers:
            gradients(loop, UNEVEN)
        return gathers.call_count, tuple(loop.network.model.lm_head.weight.to_local().shape)

    assert together(2, work) == [(2, (256, 64))] * 2


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_buckets_leave_during_the_last_backward_pass(tmp_path, lora):
    def work(group):
        model, sent = tiny.model("qwen2"), []
        loop = loop_of(model, group, tmp_path, lora=lora, micro_batch_tokens=100)

        def watch(_, __, output):
            output.register_hook(lambda _: sent.append(reduced.call_count))

        model.model.layers[0].register_forward_hook(watch)
        with patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as reduced:
            gradients(loop, UNEVEN)
        return sent

    first, second = together(2, work)
    assert len(first) > len(second) >= 1
    for *earlier, last in (first, second):
        assert last >= 3 and not any(earlier)


def test_one_process_repeats_a_step_after_some_of_its_buckets_have_left(tmp_path):
    """At half the budget these rows share nothing, and would be divided among processes in another way."""
    (prefix,) = segments((70, 0))
    rows = [
        Segment(np.concatenate([prefix.ids, [7 * n % 6], own.ids]), np.arange(71 + len(own.ids)) > 70)
        for n, own in enumerate(segments(*[(5 + n * 5 % 6, 0) for n in range(6)]))
    ]

    def work(group):
        model, failures = tiny.model("qwen2"), []
        loop = loop_of(model, group, tmp_path, micro_batch_tokens=128, max_grad_norm=0)

        def fail(_):
            if group.process_rank and not failures:
                failures.append(reduced.call_count)
                raise torch.OutOfMemoryError

        model.model.layers[0].register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
        with patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as reduced:
            return [gradients(loop, rows) for _ in range(2)], failures, loop.network.micro_batch_tokens

    first, second = together(2, work)
    assert second[1][0] >= 3 and second[2] < 64 and first[1:] == ([], 128)
    expected = plain_gradients(tiny.model("qwen2"), rows)
    for found in (*first[0], *second[0]):
        assert_close(found, expected)
