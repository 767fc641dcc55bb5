"""What a training run holds in memory at once."""

from dataclasses import replace
from itertools import chain

from lm_assets.assets.data.training_set import members
from lm_assets.assets.model.warm_start import budget_of
from lm_assets.data.dataset.index import Examples
from lm_assets.engine.graph import Graph
from lm_assets.models.batching import grouping
from lm_assets.models.eva.allocation import components_to_store
from lm_assets.models.families.configs import quantization
from lm_assets.models.hardware.costs import CPU_MICRO_BATCH, kernel_cache_bytes, memory_bytes, stream_tokens
from lm_assets.reports.workload import Workload, answers_each

_SAMPLED_STEPS, _GPU_MICRO_BATCH = 3, 8192


def peak_bytes(graph: Graph, work: Workload, largest_tree: int, steps: int | None) -> float:
    """The most memory that one process holds."""
    recipe, resolved, gpu = graph.recipe, graph.resolved, work.gpu
    train = replace(recipe.train, precision=resolved.precision)  # type: ignore[arg-type]
    lengths = work.sizes.get("length_histogram", {"edges": [resolved.max_length]})["edges"]
    longest, length = min(work.sizes["max_length"], lengths[-1] + work.answer), work.length + work.answer
    # A GPU's micro-batch is sized to what is left, so there it takes only the longest example.
    wanted = train.micro_batch_tokens or (0 if gpu else CPU_MICRO_BATCH)
    in_step = length * answers_each(recipe) * train.batch_size / train.processes
    at_once = max(min(wanted, in_step), longest)
    if not (gpu or train.micro_batch_tokens) and recipe.adapter and train.processes == 1:
        allowed = stream_tokens(resolved.config)
        each = min(at_once, allowed.stop, in_step / 2)
        at_once = max(at_once, 2 * each) if each >= allowed.start else at_once
    at_once = at_once if gpu else max(at_once, largest_tree)
    published = quantization(resolved.config) if resolved.pretrained else None
    quantized = "4bit" in (recipe.model.quantize, published)
    teacher = work.teacher.parameters * (4 if train.precision == "fp32" else 2) if work.teacher else 0
    student = memory_bytes(work.shape, train, recipe.adapter, quantized, at_once, length, gpu)
    if (adapter := recipe.adapter) and adapter.eva.precondition:
        student += 4 * components_to_store(adapter) * work.shape.layers * sum(work.shape.distinct_inputs)
    return student + teacher + kernel_cache_bytes(train, steps, gpu)


def prefix_sharing(graph: Graph, gpu: bool) -> tuple[float, int]:
    """In the first steps, the share of tokens that is computed, and the tokens of the largest prefix tree."""
    recipe, train, index = graph.recipe, graph.recipe.train, graph.node("training_set").stored()
    assert index
    shards = [entry.shard.stored() for entry in members(graph, index)]
    if not all(shard and shard.location.exists() for shard in shards):  # A plan downloads none.
        return 1.0, 0
    length, paths = index.metrics["max_length"], [shard.path for shard in shards if shard]
    examples = Examples(index.path, paths, "train", length, recipe.data.attention)
    budget = budget_of(graph.resolved, index.metrics)
    limit = train.micro_batch_tokens or (_GPU_MICRO_BATCH if gpu else CPU_MICRO_BATCH)
    tokens = computed = largest = 0
    for step in range(1, min(budget.steps, _SAMPLED_STEPS) + 1):
        rows = [[segment] for at in budget.examples(step) for segment in examples[at]]
        tokens += (unshared := sum(len(row[0].ids) for row in rows))
        division = grouping.in_trees(rows, limit, train.processes, not (gpu or train.micro_batch_tokens))
        computed += division.computed_tokens if division else unshared
        for group in chain.from_iterable(division.shares if division else []):
            largest = max(largest, grouping.group_tokens(rows, group, tree=True))
    return computed / tokens, largest
