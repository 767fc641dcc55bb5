"""EVA's pass over the data: the principal components of each target layer's input.

It sums the Gram matrix of each distinct input, with one pass over the same examples for each group of layers.
More tokens add little: going from 16,384 to twice as many explains under 1% more of the variance.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lm_assets.data.dataset.index import Examples, Segment
from lm_assets.data.dataset.order import shuffled
from lm_assets.data.dataset.remote_examples import Group, read_ahead
from lm_assets.errors import UserError
from lm_assets.models.adapters.target_layers import widths
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.batching.grouping import consecutive_groups
from lm_assets.models.eva.allocation import COMPONENTS, MEANS, SPECTRA
from lm_assets.models.eva.moments import Moments
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Eva


class _LastLayerSeen(Exception):
    """Ends a forward pass once the last layer of interest has been seen."""


@torch.no_grad()
def run_pass(
    network: Network,
    layers: dict[str, Any],
    examples: Examples,
    eva: Eva,
    count: int,
    folder: Path,
    log: Log,
) -> dict[str, Any]:
    """Writes the components into `folder`, and returns metrics. Each process takes part of every batch."""

    def pooled(layer: Moments) -> Moments:
        return layer.pooled(network.group.all_reduce) if network.group.world_size > 1 else layer

    batches = list(_batches(examples, eva, network.group))
    tokens = sum(_usable(segment, eva) for batch in batches for segment in batch)
    sharing = _sharing_inputs(network, layers, batches[0][:1])
    sizes = {owner: 4 * widths(layers[owner])[0] ** 2 for owner in sharing}
    longest = max(len(segment.ids) for batch in batches for segment in batch)
    rounds = within_budget(sizes, eva.memory_gb, _spare_bytes(network, longest))
    progress = Progress(log, "EVA", len(rounds) * len(batches))
    spectra: list[dict[str, Any]] = []
    components, means = {}, {}
    for done, owners in enumerate(rounds):
        moments = {owner: Moments(widths(layers[owner])[0], network.device) for owner in owners}
        active = dict(moments)
        for number, batch in enumerate(batches, 1):
            watched: Any = {name: (layers[name], layer.add) for name, layer in active.items()}
            _observe(network, watched, batch, eva.label_mask)
            for owner, layer in list(active.items()):
                layer.batches = number
                if (
                    eva.convergence
                    and layer.update_convergence(seen := pooled(layer)) >= eva.convergence
                    and number > eva.min_batches
                    and seen.rows > count
                ):
                    del active[owner]
            progress.update(done * len(batches) + number)
            if not active:
                break
        active.clear()
        for owner in owners:
            layer = pooled(moments.pop(owner))
            singular_values, components[owner], variance = layer.principal(count)
            means[owner] = layer.mean.cpu()
            spectra.append(
                {
                    "layers": sharing[owner],
                    "width": components[owner].shape[1],
                    "tokens": layer.rows,
                    "batches": layer.batches,
                    "cosine": layer.cosine,
                    "total_variance": variance,
                    "singular_values": singular_values.tolist(),
                }
            )
    if network.group.is_main:
        save_file(components, folder / COMPONENTS)
        save_file(means, folder / MEANS)
        (folder / SPECTRA).write_text(json.dumps(spectra))
    metrics = {
        "layers": len(layers),
        "decompositions": len(spectra),
        "components": count,
        "tokens": min(tokens, max(entry["tokens"] for entry in spectra)),
        "batches": max(entry["batches"] for entry in spectra),
        "passes": len(rounds),
        "statistics_gb": max(sum(sizes[owner] for owner in owners) for owners in rounds) / 1e9,
    }
    if eva.convergence:
        metrics["converged"] = sum(entry["cosine"] >= eva.convergence for entry in spectra)
        metrics["lowest_cosine"] = min(entry["cosine"] for entry in spectra)
    return metrics


def within_budget(sizes: dict[str, int], memory_gb: float, spare: float = math.inf) -> list[list[str]]:
    """Groups consecutive layers whose Gram matrices fit together in the budget, and in the spare bytes."""
    for name, size in sizes.items():
        if size > memory_gb * 1e9:
            raise UserError(f"adapter.eva.memory_gb: {name} alone needs {size / 1e9:.2g} GB; raise it.")
    return consecutive_groups(sizes, min(memory_gb * 1e9, spare))


def _spare_bytes(network: Network, longest: int) -> float:
    if not (budget := network.memory.budget):
        return math.inf
    tokens = max(longest, network.micro_batch_tokens)
    return budget.limit - budget.footprint.forward_peak(tokens, budget.savings(tokens))


def _usable(segment: Segment, eva: Eva) -> int:
    return int(segment.mask[1:].sum()) if eva.label_mask else len(segment.ids)


def _batches(examples: Examples, eva: Eva, group: Group) -> Iterator[list[Segment]]:
    """The pass's batches, up to `eva.tokens` and never more than one epoch."""
    order, tokens = map(int, shuffled(len(examples), eva.seed, 0)), 0
    # Nothing is fetched ahead, since any batch may be the last.
    batches = read_ahead(examples, iter(lambda: list(islice(order, eva.batch_size)), []), group, ahead=0)
    while tokens < eva.tokens and (indices := next(batches, None)):
        batch = [segment for index in indices for segment in examples[index]]
        tokens += sum(_usable(segment, eva) for segment in batch)
        yield batch


def _sharing_inputs(
    network: Network, layers: dict[str, Any], segments: list[Segment]
) -> dict[str, list[str]]:
    """Groups the layers that receive one tensor, such as q, k and v, under the first of them."""
    inputs: dict[str, torch.Tensor] = {}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            record = partial(lambda name, _, args: inputs.update({name: inputs.get(name, args[0])}), name)
            hooks.enter_context(layer.register_forward_pre_hook(record))
        beginnings = [Segment(segment.ids[:32], segment.mask[:32]) for segment in segments]
        network.decode(lay_out(beginnings, network.packed, network.device))
    if not inputs:
        raise UserError(
            "adapter.targets: EVA needs a linear layer among them; add one, or use another `init`."
        )
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, tensor in inputs.items():
        groups.setdefault((tensor.data_ptr(), tensor.shape), []).append(name)
    return {names[0]: names for names in groups.values()}


def _observe(
    network: Network,
    watched: dict[str, tuple[Any, Callable[[torch.Tensor], None]]],
    segments: list[Segment],
    label_mask: bool,
) -> None:
    last = list(watched.values())[-1][0]

    def hook(add: Callable[[torch.Tensor], None], layer: Any, args: tuple[torch.Tensor]) -> None:
        rows = args[0].reshape(-1, args[0].shape[-1])
        wanted, tokens = batch.predicting + 1 if label_mask else batch.real, batch.inputs["input_ids"].numel()
        if tile := network.memory.tile:
            rows = rows[wanted[(wanted >= tile.start) & (wanted < tile.stop)] - tile.start]
        elif len(rows) == tokens:  # An expert sees only the tokens sent to it.
            rows = rows[wanted]
        with torch.autocast(network.device.type, enabled=False):
            add(rows)
        # A sharded block must run to its end.
        if layer is last and not network.sharded and (not tile or tile.stop == tokens):
            raise _LastLayerSeen

    with ExitStack() as hooks:
        for layer, add in watched.values():
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, add)))
        for batch in network.micro_batches(segments, share=False):
            with suppress(_LastLayerSeen):
                network.decode(batch)
