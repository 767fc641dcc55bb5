"""Gives a vLLM server its weights: a stored model's once, or those in training before each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from lm_assets.inference.vllm.adapters import ServedAdapters
from lm_assets.inference.vllm.client import ServedModel
from lm_assets.inference.vllm.probes import Probes
from lm_assets.models.network import Network

SaveAdapter = Callable[[Path], bool]
"""Saves the adapter in training as a peft folder. False if there is none yet."""


@dataclass
class StoredWeights:
    adapters: ServedAdapters
    probes: Probes
    adapter: Path | None
    """A trained adapter, or None for the base."""

    def current(self) -> ServedModel:
        self.adapters.client.require_base()
        if not self.adapter:
            return self.adapters.client.base
        self.probes.check_layers(model := self.adapters.load(self.adapter), self.adapters)
        return model

    def close(self) -> None:
        self.adapters.close()


@dataclass
class TrainedWeights:
    """Every process must call `current` at the same time. Only the main one loads and probes."""

    adapters: ServedAdapters
    probes: Probes
    network: Network
    save: SaveAdapter
    temperature: float
    _model: ServedModel | None = field(default=None, init=False)

    def current(self) -> ServedModel:
        group = self.network.group
        if not self._model:
            self.adapters.client.require_base()
        loaded = None
        if group.is_main:
            model = self._update()
            loaded = model.name, model.adapter and str(model.adapter)
        name, folder = group.all_gather(loaded)[0]
        self._model = ServedModel(name, folder and Path(folder))
        return self._model

    def close(self) -> None:
        self.adapters.close()

    def _update(self) -> ServedModel:
        previous = self._model
        if not previous:
            self.adapters.remove_leftovers()
            if self.temperature != 1:
                self.probes.check_temperature()
        self.adapters.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.adapters.folder) as saved:
            model = self.adapters.load(Path(saved)) if self.save(Path(saved)) else self.adapters.client.base
        if previous and previous.adapter:
            self.adapters.unload(previous.name)
        elif model != previous:
            if model.adapter:
                self.probes.check_layers(model, self.adapters)
            self.probes.check_agreement(model, self.network)
        return model
