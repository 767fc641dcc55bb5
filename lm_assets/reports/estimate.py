"""The tokens, steps, memory and time of a recipe's training, before it runs."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lm_assets.assets.training_set import members
from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.order import Budget
from lm_assets.engine.graph import Graph
from lm_assets.models import grouping
from lm_assets.models.costs import CPU_MICRO_BATCH, Shape, memory_bytes, operations_per_token
from lm_assets.models.families.configs import quantization
from lm_assets.models.precision import may_have_gpu, torch_dtype
from lm_assets.models.prefix_trees import distinct_tokens

# The share of large products' rate that a whole step reaches.
_EFFICIENCY = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SAMPLED_STEPS, _GPU_MICRO_BATCH = 3, 8192


@dataclass
class Estimate:
    """What cannot be told is None."""

    counted: bool
    """Whether the training set is built. If not, every example counts as `data.max_length` tokens."""
    steps: int | None = None
    tokens: int | None = None
    memory_gb: float | None = None
    """What the device must hold: on a GPU one process's least, and on the CPU all the processes'."""
    device_memory_gb: float | None = None
    fits: bool | None = None
    seconds: float | None = None


def estimate(graph: Graph) -> Estimate:
    recipe, resolved, remote = graph.recipe, graph.resolved, graph.resolved.backend.remote_device
    train = replace(recipe.train, precision=resolved.precision)  # type: ignore[arg-type]
    index = graph.node("training_set").stored()
    sizes = (
        index.metrics if index else {"train_examples": 1, "tokens": resolved.max_length, "trained_share": 1}
    )
    length, found = sizes["tokens"] / sizes["train_examples"], Estimate(counted=bool(index))
    if index or not train.epochs:
        budget = Budget(train, sizes["train_examples"], sizes["tokens"], resolved.max_length)
        found.steps, found.tokens = budget.steps, round(budget.total * length)
    if recipe.objective.samples or recipe.objective.teacher:  # Their answers and teachers are not known yet.
        return Estimate(found.counted, found.steps)
    if not (shape := Shape.of(resolved.config)):
        return found

    torch = None if remote else _torch_with_gpu()
    gpu = remote == "gpu" if remote else bool(torch)
    longest = (
        min(resolved.max_length, index.metrics["length_histogram"]["edges"][-1])
        if index
        else resolved.max_length
    )
    # A GPU's micro-batch is sized to what is left, so there it takes only the longest example.
    wanted = train.micro_batch_tokens or (0 if gpu else CPU_MICRO_BATCH)
    at_once = max(min(wanted, length * train.batch_size / train.processes), longest)
    computed, largest_tree = _sharing(graph, gpu)
    at_once = at_once if gpu else max(at_once, largest_tree)
    published = None if resolved.parent else quantization(resolved.config)
    quantized = "4bit" in (recipe.model.quantize, published)
    memory = memory_bytes(shape, train, recipe.adapter, quantized, at_once, length, gpu)
    found.memory_gb = memory * (1 if gpu or remote else train.processes) / 1e9
    if remote:  # This machine says nothing about the nodes.
        return found
    found.device_memory_gb = (torch.cuda.get_device_properties(0).total_memory if torch else _memory()) / 1e9
    found.fits = found.memory_gb <= found.device_memory_gb
    if found.tokens:
        # The head runs for every target, and a branch attends to the whole of its trunk.
        targets, reach = sizes["trained_share"] / computed, length * (2 - computed)
        work = found.tokens * computed * operations_per_token(shape, bool(recipe.adapter), reach, targets)
        rate = _gpu_rate(torch, train.precision) * train.processes if torch else _cpu_rate(train.precision)
        # Each of these runs the model forward once more.
        passes = train.gradient_checkpointing + bool(shape.experts and recipe.model.router_loss)
        found.seconds = work * (1 + 0.4 * passes) / (_EFFICIENCY * rate)
    return found


def _sharing(graph: Graph, gpu: bool) -> tuple[float, int]:
    """In the first steps, the share of tokens that is computed, and the tokens of the largest prefix tree."""
    recipe, train, index = graph.recipe, graph.recipe.train, graph.node("training_set").stored()
    if not index or (recipe.adapter and recipe.adapter.dropout):
        return 1.0, 0
    shards = [entry.shard.stored() for entry in members(graph, index)]
    if not all(shards):
        return 1.0, 0
    length, paths = graph.resolved.max_length, [shard.path for shard in shards if shard]
    examples = Examples(index.path, paths, "train", length, recipe.data.attention)
    budget = Budget(train, len(examples), index.metrics["tokens"], length)
    room = train.micro_batch_tokens or (_GPU_MICRO_BATCH if gpu else CPU_MICRO_BATCH)
    tokens = computed = largest = 0
    for step in range(1, min(budget.steps, _SAMPLED_STEPS) + 1):
        rows = [[segment] for at in budget.examples(step) for segment in examples[at]]
        tokens += (whole := sum(len(row[0].ids) for row in rows))
        division = grouping.in_trees(rows, room, train.processes, not (gpu or train.micro_batch_tokens))
        computed += division.computed_tokens if division else whole
        for group in chain.from_iterable(division.shares if division else []):
            largest = max(largest, distinct_tokens([rows[at][0] for at in group]))
    return computed / tokens, largest


def _torch_with_gpu() -> Any:
    if not may_have_gpu():
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _memory() -> int:
    with suppress(OSError, ValueError):
        return min(int(_CONTAINER_LIMIT.read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total


def _cpu_rate(precision: str) -> float:
    """numpy loads in a moment but has no bf16, which runs at about twice the rate of fp32."""
    matrix = np.ones((1024, 1024), np.float32)
    return _rate(lambda: matrix.dot(matrix.copy()), 1024) * (2 if precision == "bf16" else 1)


def _gpu_rate(torch: Any, precision: str) -> float:
    matrix = torch.ones(4096, 4096, device="cuda", dtype=torch_dtype(precision))
    return _rate(lambda: float((matrix @ matrix)[0, 0]), 4096)


def _rate(multiply: Callable[[], Any], size: int) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
