"""One process's memory in a sharded step, simulated: the tensors are fake, and so are the other processes.

`python -m lm_assets_tests.training.sharded_memory` gives it for a 70B Llama, trained in full on 64 GPUs.
It counts tensors alone, and not the CUDA context, NCCL's buffers or the allocator's gaps.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_assets.data.dataset.index import Segment
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import local, shard
from lm_assets.models.hardware.costs import head_rows
from lm_assets.models.kernels import attention
from lm_assets.models.losses import cross_entropy
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Train
from lm_assets.training.optim.optimizers import create_optimizer
from lm_assets.training.optim.parameters import TrainableParameters
from lm_assets.training.step import Step, add_gradients

CPU = torch.device("cpu")
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


class Memory(TorchDispatchMode):
    """The bytes of the storages that are alive. FSDP2 frees one by resizing it, so that is followed too."""

    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak, self.at_peak = {}, 0, 0, []

    def add(self, tensor, label):
        storage = tensor.untyped_storage()
        if id(storage) not in self.live:
            self.live[id(storage)] = label, 0
            weakref.finalize(storage, self._freed, id(storage))
            self._resized(storage)

    def _freed(self, key):
        self.total -= self.live.pop(key)[1]

    def _resized(self, storage):
        if id(storage) in self.live:
            label, before = self.live[id(storage)]
            self.live[id(storage)] = label, storage.nbytes()
            self.total += storage.nbytes() - before
            if self.total > self.peak:
                self.peak, self.at_peak = self.total, list(self.live.values())

    @contextmanager
    def following(self):
        def resize(storage, size, resize=torch.UntypedStorage.resize_):
            resize(storage, size)
            self._resized(storage)

        with patch.object(torch.UntypedStorage, "resize_", resize), self:
            yield

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        # A real wait gives its input back.
        waits = operation is torch.ops._c10d_functional.wait_tensor.default
        result = arguments[0] if waits else operation(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or hasattr(tensor, "elem")):
                self.add(tensor, f"{operation} {tuple(tensor.shape)} {tensor.dtype}")
        return result


def _flash(_module, query, key, value, *_, **__):
    """Keeps what a GPU's flash attention keeps, where the CPU's path would not."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query.to(value.dtype), key.to(value.dtype), value, is_causal=True)[0].transpose(1, 2), None


@torch.no_grad()
def _packed(network, _):
    """In place of the probes, which need real numbers. FSDP2 gathers ahead only after a first pass."""
    network._pack(True)
    network.run_decoder(network._batch(network.probes[:1]))


def step_memory(config, processes, tokens):
    """For one row in each process, in bf16, with the blocks recomputed and AdamW's moments in place."""
    distributed.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    with ExitStack() as stack:
        stack.callback(distributed.destroy_process_group)
        mesh = distributed.device_mesh.init_device_mesh("cpu", (processes,))  # It cannot be of fake tensors.
        for change in (
            patch("torch.distributed.device_mesh.init_device_mesh", lambda *_: mesh),
            patch.object(Network, "_choose_layout", _packed),
            patch.dict(attention.AttentionInterface._global_mapping, {attention.NAME: _flash}),
            patch.object(cross_entropy, "head_rows", lambda _, *rest: head_rows(True, *rest)),
            patch.object(cross_entropy, "_STRIP_ON_CPU", 256),  # Compiled, it keeps no fp32 logits either.
        ):
            stack.enter_context(change)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**config))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape)))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape))
        shard(model, torch.float32, CPU, torch.bfloat16)
        network = Network(model, "bf16", tokens, tokens, ProcessGroup(CPU, 0, processes))
        network.memory.follow(None, True, print)
        parameters, memory = TrainableParameters(model, network.group), Memory()
        optimizer = create_optimizer(model, list(parameters.local.values()), Train(learning_rate=1e-5))
        for weight in parameters.local.values():
            memory.add(local(weight), "weights")
            optimizer.state[weight] = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            for moment in optimizer.state[weight].values():
                memory.add(moment, "AdamW's moments")
        rows = [Segment(np.full(tokens, number), np.ones(tokens, bool)) for number in range(processes)]
        with memory.following():
            add_gradients(network, Step.of(network, rows), 0)
        return memory


if __name__ == "__main__":
    found, parts, counts = step_memory(LLAMA_70B, 64, 4096), Counter(), Counter()
    for name, size in found.at_peak:
        parts[name] += size
        counts[name] += bool(size)
    print(f"Simulated peak: {found.peak / 1e9:.1f} GB")
    for name, size in parts.most_common(25):
        print(f"{size / 1e9:7.2f} GB  {counts[name]:5} x {name}")
