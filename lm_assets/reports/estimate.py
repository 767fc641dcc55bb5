"""The tokens, steps, memory and time of a recipe's training, before it runs."""

import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lm_assets.assets.model.run import baseline_key
from lm_assets.assets.model.warm_start import WarmStart, budget_of
from lm_assets.assets.sweep.halving import halve
from lm_assets.assets.sweep.pausing import model_of
from lm_assets.assets.sweep.race import diverged_at
from lm_assets.data.dataset.split import AUTO_ROWS
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Nodes, replace_nodes
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.hardware.costs import Shape
from lm_assets.models.hardware.precision import may_have_gpu, torch_dtype
from lm_assets.recipe.schema import Halving
from lm_assets.reports.footprint import peak_bytes, prefix_sharing
from lm_assets.reports.workload import Workload, answers_each
from lm_assets.store.hashing import hash_value
from lm_assets.store.runs import known_runs
from lm_assets.store.store import Store

# The share of large products' rate that a whole step reaches.
_EFFICIENCY = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# A build imports its libraries once, and each of its workers reads the model's weights.
_START_SECONDS, _PARAMETERS_A_SECOND = 8, 2e8


@dataclass
class Estimate:
    """What cannot be told is None."""

    counted: bool
    """Whether the training set is built. If not, every example counts as long as a block of text."""
    steps: int | None = None
    """The steps that are left to train. The tokens and the time are for these."""
    tokens: int | None = None
    memory_gb: float | None = None
    """What the device must hold: on a GPU one process's least, and on the CPU all the processes'."""
    device_memory_gb: float | None = None
    fits: bool | None = None
    seconds: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    """The seconds of each part of the work."""
    runs: int = 1
    sampled: bool = False
    """Whether answers are sampled. Each counts as `objective.max_new_tokens` long."""


def estimate(graph: Graph) -> Estimate:
    return Estimator(graph.store).of(graph)


def estimate_sweep(store: Store, variants: list[Graph], halving: Halving | None = None) -> Estimate:
    """For those that are yet to be trained, one after another. The memory is that of the largest."""
    estimator = Estimator(store)
    runs = _partial_runs(variants, halving) if halving else [(graph, 0) for graph in variants]
    runs = [(graph, done) for graph, done in runs if estimator.is_new(model_of(graph))]
    estimates = [estimator.of(*run) for run in runs]

    def joined(name: str, join: Callable[[list[Any]], Any] = sum) -> Any:
        values = [getattr(one, name) for one in estimates]
        return None if None in values or not values else join(values)

    names = dict.fromkeys(name for one in estimates for name in one.parts)
    return Estimate(
        all(one.counted for one in estimates),
        joined("steps"),
        joined("tokens"),
        joined("memory_gb", max),
        joined("device_memory_gb", max),
        joined("fits", all),
        seconds := joined("seconds"),
        {name: sum(one.parts.get(name, 0) for one in estimates) for name in names} if seconds else {},
        len({graph.name for graph, _ in runs}),
        any(one.sampled for one in estimates),
    )


def _partial_runs(variants: list[Graph], halving: Halving) -> list[tuple[Graph, int]]:
    """Each run up to a rung or to its end, with the step that it starts from.

    Where a rung is not yet decided, those that lead so far go on, and then those that are listed first.
    """
    runs: list[tuple[Graph, int]] = []
    reached: dict[str, int] = {}

    def foresee(run: Graph) -> dict[str, float] | None:
        if diverged_at(model := model_of(run)):
            return None
        runs.append((run, reached.get(run.name, 0)))
        reached[run.name] = run.recipe.train.stop_at_step or 0
        return result.metrics if (result := model.stored()) else {"val_loss": inf, "base_val_loss": inf}

    if any(variant.recipe.train.epochs and not variant.node("training_set").stored() for variant in variants):
        return [(graph, 0) for graph in variants]  # No step can be counted.
    halve(variants, halving, foresee, lambda line: None, expected_sizes)
    return runs


class Estimator:
    """Estimates runs one after another. Work that several share is counted for the first."""

    def __init__(self, store: Store) -> None:
        self._runs = cache(partial(known_runs, store))
        self._shared: dict[str, tuple[float, int]] = {}
        self._counted: set[str] = set()
        self._rates: dict[str, float] = {}

    @cached_property
    def _torch(self) -> Any:
        """The module, if there is a GPU. Without one, a plan does not import it."""
        return torch if may_have_gpu() and (torch := import_module("torch")).cuda.is_available() else None

    def of(self, graph: Graph, done: int = 0) -> Estimate:
        """`done` steps will have been taken by then."""
        recipe, resolved, remote = graph.recipe, graph.resolved, graph.resolved.backend.remote_device
        index, node = graph.node("training_set").stored(), graph.node(recipe.result_asset)
        sizes, countable = expected_sizes(graph), index or not recipe.train.epochs
        result = Estimate(bool(index), sampled=recipe.objective.samples)
        one_step = replace(recipe.train, steps=1, epochs=None, stop_at_step=None)
        budget = budget_of(resolved, sizes, None if countable else one_step)
        if index and not node.pending and not node.stored():
            done = max(done, WarmStart(resolved, node.identity, sizes, self._runs(node.asset)).done)
        length = sizes["tokens"] / sizes["train_examples"]
        answer = result.sampled and min(recipe.objective.max_new_tokens, max(sizes["max_length"] - length, 1))
        shape = Shape.of(resolved.config)
        gpu = remote == "gpu" if remote else bool(self._torch)
        computed, largest_tree = self._sharing(graph, gpu) if shape and not answer else (1.0, 0)
        if countable:
            result.steps = budget.steps - done
            result.tokens = round(budget.rows_after(done) * answers_each(recipe) * (length + answer))
        if not shape:
            return result
        work = Workload(recipe, budget, shape, _teacher(graph), sizes, computed, answer, gpu)
        memory = peak_bytes(graph, work, largest_tree, result.steps)
        result.memory_gb = memory * (1 if gpu or remote else recipe.train.processes) / 1e9
        if remote:  # This machine says nothing about the nodes.
            return result
        capacity = self._torch.cuda.get_device_properties(0).total_memory if gpu else _memory()
        result.device_memory_gb = capacity / 1e9
        result.fits = result.memory_gb <= result.device_memory_gb
        if countable:
            result.parts = self._parts(graph, work, done)
            result.seconds = sum(result.parts.values())
        return result

    def is_new(self, node: Node) -> bool:
        """Whether it has to be built, and has not been counted."""
        return not node.stored() and self._first(_provisional_key(node))

    def _first(self, key: str) -> bool:
        first = key not in self._counted
        self._counted.add(key)
        return first

    def _parts(self, graph: Graph, work: Workload, done: int) -> dict[str, float]:
        if (precision := graph.resolved.precision) not in self._rates:
            self._rates[precision] = _gpu_rate(self._torch, precision) if work.gpu else _cpu_rate(precision)
        rate = _EFFICIENCY * self._rates[precision] * (graph.recipe.train.processes if work.gpu else 1)
        work = replace(work, rate=rate)
        operations = {
            "steps": work.steps(done),
            "choosing the rate": work.rate_choice(done),
            "sampling": work.sampling(done),
            "the teacher": work.teaching(done),
            "validation": work.validation(done, not done and self._validates_base(graph)),
        }
        jobs = 1
        for asset, name, count in (
            ("svd_checkpoint", "the SVD pass", work.svd_pass),
            ("reference_scores", "the reference's pass", work.reference_pass),
        ):
            if asset in graph.layout and self.is_new(graph.node(asset)):
                operations[name], jobs = count(), jobs + 1
        loading = jobs * work.shape.parameters / _PARAMETERS_A_SECOND
        loading += _START_SECONDS * self._first("imports")
        return {name: count / rate for name, count in operations.items() if count} | {"loading": loading}

    def _validates_base(self, graph: Graph) -> bool:
        key = baseline_key(model_of(graph))
        return not key or (not graph.store.note(key) and self._first(key))

    def _sharing(self, graph: Graph, gpu: bool) -> tuple[float, int]:
        recipe, train, data = graph.recipe, graph.recipe.train, graph.node("training_set")
        if not data.stored() or (recipe.adapter and recipe.adapter.dropout):
            return 1.0, 0
        key = hash_value([data.fingerprint, train.batch_size, train.micro_batch_tokens, train.processes])
        if key not in self._shared:
            self._shared[key] = prefix_sharing(graph, gpu)
        return self._shared[key]


def expected_sizes(graph: Nodes) -> dict[str, Any]:
    """The training set's metrics. Until it is built, they assume rows of full length, enough for any run."""
    if index := graph.node("training_set").stored():
        return index.metrics
    resolved = graph.resolved
    wanted, rows = resolved.recipe.data.validation, 10**12
    held_out = AUTO_ROWS if wanted == "auto" else wanted if isinstance(wanted, int) else 0
    length = resolved.max_length // (2 if resolved.recipe.objective.samples else 1)
    sizes = {"train_examples": rows, "tokens": rows * length, "trained_share": 1}
    sizes["max_length"] = resolved.lengths.needed(length)
    return sizes | {"validation_examples": held_out, "validation_tokens": held_out * length}


def _provisional_key(node: Node) -> str:
    """Identifies a node as its fingerprint does, but is known before its data is built."""
    if not node.pending:
        return node.fingerprint
    inputs = replace_nodes(node.inputs, lambda need, _: _provisional_key(need))
    return hash_value([node.asset, node.settings, inputs])


def _teacher(graph: Graph) -> Shape | None:
    objective = graph.recipe.objective
    if name := objective.teacher_recipe:
        return Shape.of(ResolvedRecipe(graph.store, name).config)
    if isinstance(objective.teacher, str):
        return Shape.of(ModelFiles(graph.store, "objective.teacher", objective.teacher).config)
    return None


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
    return 2 * size**3 / min(timeit.repeat(multiply, number=1, repeat=5))
