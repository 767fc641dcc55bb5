"""How a run's rows will be grouped into micro-batches."""

from itertools import chain

from lm_assets.assets.data.training_set import members
from lm_assets.assets.model.fitting import Fit
from lm_assets.assets.model.warm_start import budget_of
from lm_assets.data.dataset.index import Examples
from lm_assets.engine.graph import Graph
from lm_assets.models.batching import grouping
from lm_assets.models.hardware.costs import stream_tokens
from lm_assets.reports.workload import Workload, answers_each

_SAMPLED_STEPS = 3


def largest_micro_batch(fit: Fit, work: Workload, largest_tree: int) -> int:
    """The most tokens that one process has in its model at once."""
    recipe, budget, train = work.recipe, fit.budget, fit.footprint.train
    in_step = (work.length + work.answer) * answers_each(recipe) * train.batch_size / train.processes
    at_once = max(min(budget.micro_batch_tokens, in_step), fit.longest)
    if not budget.allows_streams(work.sizes["max_length"]):
        return round(at_once)
    allowed = stream_tokens(work.shape)
    if (
        recipe.adapter
        and train.processes == 1
        and (each := min(at_once, allowed.stop, in_step / 2)) >= allowed.start
    ):
        at_once = max(at_once, 2 * each)
    return round(max(at_once, largest_tree))


def prefix_sharing(graph: Graph, fit: Fit) -> tuple[float, int]:
    """In the first steps, the share of tokens that is computed, and the tokens of the largest prefix tree."""
    recipe, train, index = graph.recipe, fit.footprint.train, graph.node("training_set").stored()
    assert index
    shards = [entry.shard.stored() for entry in members(graph, index)]
    if not all(shard and shard.location.exists() for shard in shards):  # A plan downloads none.
        return 1.0, 0
    length, paths = index.metrics["max_length"], [shard.path for shard in shards if shard]
    examples = Examples(index.path, paths, "train", length, recipe.data.attention)
    budget = budget_of(graph.resolved, index.metrics)
    limit, free_trunk = fit.budget.micro_batch_tokens, fit.budget.allows_streams(length)
    tokens = computed = largest = 0
    for step in range(1, min(budget.steps, _SAMPLED_STEPS) + 1):
        rows = [[segment] for at in budget.examples(step) for segment in examples[at]]
        tokens += (unshared := sum(len(row[0].ids) for row in rows))
        division = grouping.in_trees(rows, limit, train.processes, free_trunk)
        computed += division.computed_tokens if division else unshared
        for group in chain.from_iterable(division.shares if division else []):
            largest = max(largest, grouping.group_tokens(rows, group, tree=True))
    return computed / tokens, largest
