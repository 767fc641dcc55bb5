"""Several LoRA adapters on one copy of their base. Each row of a pass gets the adapter of its answer."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lm_assets.models.adapters.whole_model import name_in_whole_model
from lm_assets.models.export.one_rank import beyond_plain_lora, scaled_factors
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.network import Network

_PROBE = (2, 5)


class CannotShare(Exception):
    """An adapter needs a copy of its base. The message is the reason."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """Its memory is freed once no model or request refers to it."""

    name: str
    """Identifies its weights."""
    factors: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]
    """For each adapted layer, matrices of (inputs, rank) and (rank, outputs). The second is scaled."""


class SharedAdapters:
    """Hooks the layers of a model that has no adapter of its own."""

    def __init__(self, network: Network) -> None:
        self._device, self._dtype = network.device, torch_dtype(network.precision)
        self._layers = _layers_in_row_order(network)
        self.select([])
        for layer in self._layers.values():
            layer.register_forward_hook(self._add_updates)

    def load(self, name: str, folder: Path) -> Adapter:
        """Reads a peft folder. Any thread may do so while the model runs. Raises `CannotShare`."""
        if reason := beyond_plain_lora(folder):
            raise CannotShare(reason)
        factors = {}
        for saved, pair in scaled_factors(folder).items():
            if (layer := saved if saved in self._layers else name_in_whole_model(saved)) not in self._layers:
                raise CannotShare(f"it adapts {saved}, which does not take every token in turn")
            down, up = (torch.from_numpy(part).to(self._device, self._dtype, copy=True).T for part in pair)
            factors[self._layers[layer]] = down, up
        return Adapter(name, factors)

    def select(self, adapters: list[Adapter | None]) -> None:
        """Gives the next pass's adapters: one for each sequence, or for each token where they are packed."""
        self._count, self._runs = 0, list[tuple[Adapter, slice]]()
        for adapter, run in groupby(adapters):
            first, self._count = self._count, self._count + len(list(run))
            self._runs += [(adapter, slice(first, self._count))] if adapter else []

    def _add_updates(self, layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> Any:
        if not self._runs:
            return None
        rows = inputs[0].reshape(self._count, -1, inputs[0].shape[-1]).to(self._dtype)
        results = output.reshape(self._count, -1, output.shape[-1])
        for adapter, run in self._runs:
            if pair := adapter.factors.get(layer):
                results[run].add_(rows[run] @ pair[0] @ pair[1])
        return results.view(output.shape)


@torch.no_grad()
def _layers_in_row_order(network: Network) -> dict[str, nn.Module]:
    """The decoder's linear layers that a probe shows to get all of a pass's tokens, in their order."""
    within = set(network.decoder.modules()) - {network.model.get_output_embeddings()}
    layers = {
        name: module
        for name, module in network.model.named_modules()
        if module in within and isinstance(module, nn.Linear | Conv1D) and "experts" not in name.split(".")
    }
    ordered: dict[nn.Module, bool] = {}
    tokens = _PROBE[0] * _PROBE[1]

    def note(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        shape = inputs[0].shape[:-1] if inputs else ()
        ordered[layer] = ordered.get(layer, True) and (shape[:2] == _PROBE or shape == (tokens,))

    hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
    with network.unpacked() as model:
        model(input_ids=torch.arange(tokens, device=network.device).view(_PROBE), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {name: layer for name, layer in layers.items() if ordered.get(layer)}
