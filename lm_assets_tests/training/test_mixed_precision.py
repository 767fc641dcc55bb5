"""Full training in 16 bits: what is gathered, what is freed, and what is summed in fp32."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from lm_assets_tests import tiny
from lm_assets_tests.training.forked import loop_of, together
from lm_assets_tests.training.sharded_memory import LLAMA_70B, step_memory
from lm_assets_tests.training.test_reducing import UNEVEN, gradients, plain_gradients


class Formats(TorchDispatchMode):
    """The number formats that each operation is given."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        floats = [each for each in arguments if torch.is_tensor(each) and each.is_floating_point()]
        self.seen |= {(str(operation), each.dtype) for each in floats}
        return operation(*arguments, **options or {})

    def of(self, part):
        return {dtype for name, dtype in self.seen if part in name}


def relative_error(found, expected):
    return float((torch.cat([(found[name] - expected[name]).flatten() for name in expected])).norm()) / float(
        torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    )


@pytest.mark.parametrize(
    ("kind", "precision", "dtype"),
    [("qwen3_moe", "bf16", torch.bfloat16), ("gpt2", "fp16", torch.float16)],
)
def test_sharded_blocks_are_gathered_and_run_in_16_bits_and_reduced_in_fp32(tmp_path, kind, precision, dtype):
    def work(group):
        model = tiny.model(kind)
        loop = loop_of(model, group, tmp_path, sharded=True, precision=precision, max_grad_norm=0)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        loop.state.loss_scale = loop.state.loss_scale and 256.0
        with Formats() as formats:
            found = gradients(loop, UNEVEN)
        return found, [formats.of(part) for part in ("c10d._allgather", "c10d._reduce_scatter", "grouped_mm")]

    (first, (gathered, reduced, experts)), (second, _) = together(2, work, precision)
    assert (gathered, reduced) == ({dtype}, {torch.float32})
    assert experts == ({dtype} if "moe" in kind else set())
    expected = plain_gradients(tiny.model(kind), UNEVEN)
    found = {
        name: part if part.shape == expected[name].shape else torch.cat([part, second[name]])
        for name, part in first.items()
    }
    assert relative_error(found, expected) < 0.05


def test_unsharded_experts_run_in_16_bits_too(project, in_process, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3_moe")
    train = {"precision": "bf16", "steps": 1, "gradient_checkpointing": True}
    project.recipe(model={"name": str(base)}, adapter=None, data={"validation": 0}, train=train)
    with Formats() as formats:
        result = project.build()
    assert formats.of("grouped_mm") == {torch.bfloat16}
    before, after = (load_file(folder / "model.safetensors") for folder in (base, result.path))
    experts = [name for name in before if ".experts." in name]
    assert any(not torch.equal(before[name], after[name]) for name in experts)
    assert {after[name].dtype for name in experts} == {torch.float32}


def test_a_further_block_costs_a_process_only_its_share_and_its_input():
    """A copy of each block in 16 bits would cost 8 times as much, and its whole gradient 16 times."""
    few, more = (step_memory(LLAMA_70B | {"num_hidden_layers": n, "vocab_size": 64}, 64, 64) for n in (3, 5))
    block = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672 + 2)
    assert (more.peak - few.peak) / 2 == pytest.approx(16 * block / 64, rel=0.02)
