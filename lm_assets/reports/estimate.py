"""The tokens, steps, memory and time of a recipe's training, before it runs."""

import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from math import inf
from typing import Any

import numpy as np

from lm_assets.assets.data.image_features import feature_bytes, feature_nodes, is_stored
from lm_assets.assets.model.fitting import Device, Fit
from lm_assets.assets.model.run import baseline_key
from lm_assets.assets.model.warm_start import WarmStart, budget_of
from lm_assets.assets.sweep.halving import halve
from lm_assets.assets.sweep.pausing import model_of
from lm_assets.assets.sweep.race import diverged_at
from lm_assets.data.dataset.split import AUTO_ROWS
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Nodes, replace_nodes
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.models.hardware.cards import Card
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.vision.costs import TowerShape
from lm_assets.recipe.schema import Halving, Train
from lm_assets.reports.micro_batches import largest_micro_batch, prefix_sharing
from lm_assets.reports.workload import Workload, answers_each
from lm_assets.store.hashing import hash_value
from lm_assets.store.runs import known_runs
from lm_assets.store.store import Store

# The share of large products' rate that a whole step reaches.
_EFFICIENCY = 0.6
# The share of a card's stated rate that large products reach, and how much slower they are in fp32.
_SHARE_OF_PEAK, _SLOWER_IN_FP32 = 0.75, 8
# A build imports its libraries once, and each of its workers reads the model's weights.
_START_SECONDS, _PARAMETERS_A_SECOND = 8, 2e8

Cards = tuple[Card, int | None]
"""A kind of GPU, and how many of them if that is not the recipe's `train.processes`."""


@dataclass
class Estimate:
    """What cannot be told is None."""

    counted: bool
    """Whether the training set is built. If not, every example counts as long as a block of text."""
    steps: int | None = None
    """The steps that are left to train. The tokens and the time are for these."""
    tokens: int | None = None
    memory_gb: float | None = None
    """The peak on each GPU, or of all the processes on the CPU. If it does not fit, the least."""
    device_memory_gb: float | None = None
    """The device's memory, or `train.memory_gb`."""
    fits: bool | None = None
    refusal: str | None = None
    """If it does not fit: why, and which changes would make it fit."""
    micro_batch_tokens: int | None = None
    means: list[str] = field(default_factory=list)
    """How memory is saved for the data's longest row."""
    host_memory_gb: float | None = None
    """What each GPU's checkpoints take of the host's memory, if they are moved there."""
    longest_row: int | None = None
    """The most tokens that a row could have, with every saving."""
    seconds: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    """The seconds of each part of the work."""
    runs: int = 1
    sampled: bool = False
    """Whether answers are sampled. Each counts as `objective.max_new_tokens` long."""
    image_tokens: int | None = None
    """How many of `tokens` are images' placeholders."""
    image_features_gb: float | None = None
    """The disk that the stored features take. It is 0 where all images are encoded as each step runs."""


def estimate(graph: Graph, cards: Cards | None = None) -> Estimate:
    """With `cards`, it is for those GPUs in place of the project's own devices."""
    return Estimator(graph.store, cards).of(graph)


def estimate_sweep(
    store: Store, variants: list[Graph], halving: Halving | None = None, cards: Cards | None = None
) -> Estimate:
    """For those that are yet to be trained, one after another. The memory is that of the largest."""
    estimator = Estimator(store, cards)
    runs = _partial_runs(variants, halving) if halving else [(graph, 0) for graph in variants]
    runs = [(graph, done) for graph, done in runs if estimator.is_new(model_of(graph))]
    estimates = [estimator.of(*run) for run in runs]

    def total(name: str) -> Any:
        values = [getattr(one, name) for one in estimates]
        return None if None in values or not values else sum(values)

    largest = max(
        estimates, key=lambda one: (one.fits is False, one.memory_gb or inf), default=Estimate(True)
    )
    names = dict.fromkeys(name for one in estimates for name in one.parts)
    return replace(
        largest,
        counted=all(one.counted for one in estimates),
        steps=total("steps"),
        tokens=total("tokens"),
        image_tokens=total("image_tokens"),
        seconds=(seconds := total("seconds")),
        parts={name: sum(one.parts.get(name, 0) for one in estimates) for name in names} if seconds else {},
        runs=len({graph.name for graph, _ in runs}),
        sampled=any(one.sampled for one in estimates),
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

    def __init__(self, store: Store, cards: Cards | None = None) -> None:
        self._runs, self._cards = cache(partial(known_runs, store)), cards
        self._shared: dict[str, tuple[float, int]] = {}
        self._counted: set[str] = set()
        self._rates: dict[str, float] = {}

    def of(self, graph: Graph, done: int = 0) -> Estimate:
        """`done` steps will have been taken by then."""
        recipe, resolved, (train, device) = graph.recipe, graph.resolved, self._machine(graph)
        data, node = self._node(graph, "training_set"), self._node(graph, recipe.result_asset)
        index = data and data.stored()
        sizes, countable = index.metrics if index else _assumed_sizes(resolved), index or not train.epochs
        result = Estimate(bool(index), sampled=recipe.objective.samples)
        one_step = replace(recipe.train, steps=1, epochs=None, stop_at_step=None)
        budget = budget_of(resolved, sizes, None if countable else one_step)
        if index and node and not (self._cards or node.pending or node.stored()):
            done = max(done, WarmStart(resolved, node.identity, sizes, self._runs(node.asset)).done)
        length = sizes["tokens"] / sizes["train_examples"]
        answer = result.sampled and min(recipe.objective.sampled_tokens, max(sizes["max_length"] - length, 1))
        if countable:
            result.steps = budget.steps - done
            result.tokens = round(budget.rows_after(done) * answers_each(recipe) * (length + answer))
        if "images" in sizes:
            share = sizes["image_tokens"] / (sizes["tokens"] + sizes["validation_tokens"])
            result.image_tokens = round((result.tokens or 0) * min(share, 1))
            result.image_features_gb = (
                sum(feature_bytes(resolved, shard) for _, shard in _stored_features(graph)) / 1e9
            )
        if not (fit := Fit.of(resolved, train, sizes, device)):
            return result
        computed, largest_tree = self._sharing(graph, fit) if index and not answer else (1.0, 0)
        run, typical = (
            fit.footprint,
            round(max(min(fit.budget.micro_batch_tokens, length * train.batch_size), length)),
        )
        savings = fit.budget.savings(typical)
        recomputed = savings.recomputed / run.shape.layers + savings.tiled * run.shape.share_in_mlp
        work = Workload(recipe, budget, run.shape, run.teacher, sizes, computed, answer, run.gpu, recomputed)
        _add_memory(result, fit, largest_micro_batch(fit, work, largest_tree), sizes["max_length"])
        if countable and device.memory:  # This machine says nothing about a cluster's nodes.
            result.parts = self._parts(graph, train, work, done)
            result.seconds = sum(result.parts.values())
        return result

    def _machine(self, graph: Graph) -> tuple[Train, Device]:
        """The recipe's `train` with what the machine decides, and the machine's device."""
        train: Any = graph.recipe.train
        if not self._cards:
            return replace(train, precision=graph.resolved.precision), Device.of(graph.resolved)
        card, count = self._cards
        train = replace(
            train,
            precision=card.precision if train.precision == "auto" else train.precision,
            processes=count or train.processes,
            memory_gb=train.memory_gb and min(train.memory_gb, card.memory_gb),
        )
        return train, Device(True, card.memory_gb * 1e9)

    def _node(self, graph: Graph, asset: str) -> Node | None:
        """For other GPUs a model's config is enough, though a node needs its weights or its tokenizer too."""
        with suppress(*[UserError] * bool(self._cards)):
            return graph.node(asset)
        return None

    def is_new(self, node: Node) -> bool:
        """Whether it has to be built, and has not been counted."""
        return not node.stored() and self._first(_provisional_key(node))

    def _first(self, key: str) -> bool:
        first = key not in self._counted
        self._counted.add(key)
        return first

    def _product_rate(self, precision: str, gpu: bool) -> float:
        if self._cards:
            return (
                _SHARE_OF_PEAK
                * self._cards[0].teraflops
                * 1e12
                / (_SLOWER_IN_FP32 if precision == "fp32" else 1)
            )
        if precision not in self._rates:
            self._rates[precision] = _gpu_rate(precision) if gpu else _cpu_rate(precision)
        return self._rates[precision]

    def _parts(self, graph: Graph, train: Train, work: Workload, done: int) -> dict[str, float]:
        rate = (
            _EFFICIENCY * self._product_rate(train.precision, work.gpu) * (train.processes if work.gpu else 1)
        )
        work = replace(work, rate=rate)
        operations = {
            "steps": work.steps(done),
            "choosing the rate": work.rate_choice(done),
            "sampling": work.sampling(done),
            "the teacher": work.teaching(done),
            "validation": work.validation(done, not done and self._validates_base(graph)),
        }
        if "images" in work.sizes:
            operations["encoding images"] = self._encoding(graph, work, done)
        jobs = 1
        for asset, name, count in (
            ("svd_checkpoint", "the SVD pass", work.svd_pass),
            ("reference_scores", "the reference's pass", work.reference_pass),
        ):
            if asset in graph.layout and (not (node := self._node(graph, asset)) or self.is_new(node)):
                operations[name], jobs = count(), jobs + 1
        loading = jobs * work.shape.parameters / _PARAMETERS_A_SECOND
        loading += _START_SECONDS * self._first("imports")
        return {name: count / rate for name, count in operations.items() if count} | {"loading": loading}

    def _encoding(self, graph: Graph, work: Workload, done: int) -> float:
        """The tower's operations: once for each image whose features are stored, and else in every step."""
        sizes, stored, images = work.sizes, _stored_features(graph), graph.recipe.images
        once = sum(shard["feature_tokens"] for node, shard in stored if self.is_new(node))
        each_epoch = sizes["image_tokens"] - sum(shard["image_tokens"] for _, shard in stored)
        passes = 4 if images and images.train == "tower" else 1  # Its forward pass is repeated.
        tokens = once + passes * each_epoch * work.budget.rows_after(done) / work.budget.size
        return TowerShape.of(graph.resolved.config).operations(tokens, sizes["largest_image"])

    def _validates_base(self, graph: Graph) -> bool:
        key = None if self._cards else baseline_key(model_of(graph))
        return not key or (not graph.store.note(key) and self._first(key))

    def _sharing(self, graph: Graph, fit: Fit) -> tuple[float, int]:
        recipe, train, data = graph.recipe, fit.footprint.train, graph.node("training_set")
        if recipe.adapter and recipe.adapter.dropout:
            return 1.0, 0
        key = hash_value([data.fingerprint, train.batch_size, fit.budget.micro_batch_tokens, train.processes])
        if key not in self._shared:
            self._shared[key] = prefix_sharing(graph, fit)
        return self._shared[key]


def _stored_features(graph: Graph) -> list[tuple[Node, dict[str, Any]]]:
    """The nodes that keep a file's features, each with the metrics of the file's shard."""
    shards = ((node, node.inputs["packed_shards"].stored()) for node in feature_nodes(graph))
    return [
        (node, shard.metrics)
        for node, shard in shards
        if shard and "images" in shard.metrics and node.gpu and is_stored(node)
    ]


def _add_memory(result: Estimate, fit: Fit, tokens: int, max_length: int) -> None:
    budget = fit.budget
    more_kernels = fit.footprint.kernels * budget.is_ample(max_length)
    result.memory_gb = (budget.peak(tokens) + more_kernels) * fit.sharers / 1e9
    if fit.limit:
        result.device_memory_gb, result.fits = fit.limit / 1e9, fit.fits
        result.refusal = None if fit.fits else fit.refusal()
        result.micro_batch_tokens, result.longest_row = budget.micro_batch_tokens, budget.longest_row
        result.means = budget.savings(tokens).describe(fit.footprint.shape.layers)
        result.host_memory_gb = fit.on_host / 1e9 or None


def expected_sizes(graph: Nodes) -> dict[str, Any]:
    """The training set's metrics, or what is assumed of them until it is built."""
    index = graph.node("training_set").stored()
    return index.metrics if index else _assumed_sizes(graph.resolved)


def _assumed_sizes(resolved: ResolvedRecipe) -> dict[str, Any]:
    """Rows of full length, and enough of them for any run."""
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


def _cpu_rate(precision: str) -> float:
    """numpy loads in a moment but has no bf16, which runs at about twice the rate of fp32."""
    matrix = np.ones((1024, 1024), np.float32)
    return _rate(lambda: matrix.dot(matrix.copy()), 1024) * (2 if precision == "bf16" else 1)


def _gpu_rate(precision: str) -> float:
    torch = import_module("torch")
    matrix = torch.ones(4096, 4096, device="cuda", dtype=torch_dtype(precision))
    return _rate(lambda: float((matrix @ matrix)[0, 0]), 4096)


def _rate(multiply: Callable[[], Any], size: int) -> float:
    return 2 * size**3 / min(timeit.repeat(multiply, number=1, repeat=5))
