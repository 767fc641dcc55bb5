"""Measures a training step's GPU memory at real sizes, on tensors that have shapes and no data.

`python -m lm_assets_tests.memory.fake_step` prints the figures that the docs give. The step is the product's
own, apart from its probes, which need numbers. Kernels run uncompiled, which takes more memory than compiled.
"""

import weakref
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from lm_assets.data.dataset.index import Segment
from lm_assets.models.adapters.adapted import NewAdapter
from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.hardware.costs import RUNTIME_BYTES, Shape, head_rows
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.loading import offline
from lm_assets.models.memory.budget import MemoryBudget
from lm_assets.models.memory.footprint import TILE_TOKENS, Footprint
from lm_assets.models.network import Network
from lm_assets.models.quantized_experts import quantize_experts
from lm_assets.recipe.schema import Adapter, Eva, Train
from lm_assets.training.step import Step, add_gradients

with offline():  # On some CPUs, it looks online as it loads.
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_8B |= {"max_position_embeddings": 1 << 20, "tie_word_embeddings": False}
QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936, "num_experts": 128}
QWEN3_30B |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False}
LORA = Adapter(init="default", eva=Eva(precondition=False))
ON_ATTENTION = Adapter(init="default", eva=Eva(precondition=False), targets=("self_attn",))


class Measured(NamedTuple):
    gpu_gb: float
    """With a GPU's context, and without what its allocator wastes."""
    host_gb: float
    planned_gb: float
    means: list[str]


class Allocations(TorchDispatchMode):
    """Every tensor counts as a GPU's, except those that `offloading` moves to the host."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = Counter(), Counter()
        self._place, self._seen = "gpu", weakref.WeakSet()

    def add(self, tensors, workspace=0):
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(tensors) if torch.is_tensor(leaf)):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live[self._place] += storage.nbytes()
                weakref.finalize(storage, self.live.subtract, {self._place: storage.nbytes()})
        self.peak |= self.live + Counter(gpu=workspace)

    def offloading(self):
        def to_host(tensor):
            self._place = "host"
            copy, self._place = tensor.clone(), "gpu"
            return copy

        return torch.autograd.graph.saved_tensors_hooks(to_host, torch.clone)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_flash = "varlen_attn_backward" in str(operation)
        self.add(result, flash_workspace(args[1]) if is_flash else 0)
        return result


def flash_workspace(query):
    """As flash_api.cpp has it for one sequence on an H100: sums of dq in fp32, and dk and dv by head."""
    return query.numel() * (4 * -(-132 // query.shape[1]) + 2 * 2)


def on_meta(config, adapter, quantized):
    with torch.device("meta"), patch("lm_assets.models.adapters.adapted.fuse"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if adapter else torch.float32)
        model.is_loaded_in_4bit = quantized
        for name, layer in list(model.model.named_modules()) if quantized else ():
            if type(layer) is torch.nn.Linear:
                model.model.set_submodule(
                    name, Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16)
                )
        if quantized:
            quantize_experts(model)
        if adapter:
            NewAdapter(model, adapter, target_layers(model, adapter), None, [], 0)
    return model


def make_fake(model):
    """peft cannot adapt a model whose tensors are fake already."""
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
            module._parameters[name] = torch.nn.Parameter(new, old.requires_grad)
        for name, old in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(old.shape, dtype=old.dtype)
        if type(module) is Linear4bit:
            shape = torch.Size([module.out_features, module.in_features])
            codes = torch.empty(shape.numel() // 2, 1, dtype=torch.uint8)
            module._parameters["weight"] = weight = torch.nn.Parameter(codes, requires_grad=False)
            module.register_buffer("scales", torch.empty(shape.numel() // 64))
            weight.quant_state = QuantState(module.scales, shape, None, 64, "nf4", torch.bfloat16)


def measure(config, tokens, memory_gb, adapter=LORA, quantized=True):
    """One step on a row of that many tokens, all targets, with an earlier one's gradients and moments."""
    config = AutoConfig.for_model(**config)
    run = Footprint(
        Shape.of(config.to_dict()),
        Train(precision="bf16"),
        adapter,
        True,
        quantized,
        quantized and "moe" in config.model_type,
    )
    budget, allocations = MemoryBudget(run, memory_gb * 1e9), Allocations()
    with ExitStack() as stack:
        for name, stand_in in {
            "torch.Tensor.is_cpu": False,
            "lm_assets.models.kernels.attention._runs_flash": lambda device: True,
            "lm_assets.models.losses.cross_entropy.head_rows": lambda _, *rest: head_rows(True, *rest),
            "lm_assets.models.memory.saver.TILE_TOKENS": {"cpu": TILE_TOKENS["cuda"]},
            "lm_assets.models.memory.saver.save_on_cpu": allocations.offloading,
            "lm_assets.models.kernels.elementwise.compiles": lambda tensor: False,
            "lm_assets.models.kernels.fused_blocks.differing_modules": lambda *_: set(),
            "lm_assets.models.network.Network._choose_layout": lambda network, _: network._pack(True),
        }.items():
            stack.enter_context(patch(name, stand_in))
        model = on_meta(config, adapter, quantized)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        make_fake(model)
        network = Network(model, "bf16", tokens, budget.micro_batch_tokens)
        network.memory.follow(budget, False, lambda line: None)
        if adapter:
            fuse(model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        moments = [[torch.zeros_like(weight) for weight in trained] for _ in range(2)]
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        allocations.add([*model.parameters(), *model.buffers(), moments, [weight.grad for weight in trained]])
        with allocations:
            row = Segment(np.zeros(tokens, np.int64), np.ones(tokens, bool))
            add_gradients(network, Step.of(network, [row]), 0)
    peak, means = allocations.peak, network.memory.strongest.describe(config.num_hidden_layers)
    return Measured((peak["gpu"] + RUNTIME_BYTES) / 1e9, peak["host"] / 1e9, budget.peak(tokens) / 1e9, means)


if __name__ == "__main__":
    for case in ((LLAMA_8B, 80_000, 24), (LLAMA_8B, 350_000, 80), (QWEN3_30B, 4096, 24, ON_ATTENTION)):
        print(case[0]["model_type"], *case[1:3], measure(*case))
