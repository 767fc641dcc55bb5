"""The tensors of a checkpoint, which any number of processes can load, sharded or not."""

from collections.abc import Callable
from typing import Any

import torch

from lm_assets.models.distributed.sharding import rows_of
from lm_assets.training.checkpoint.shard_files import Shard, split
from lm_assets.training.optim.parameters import TrainableParameters

State = dict[str, Any]


class CheckpointTensors:
    def __init__(self, parameters: TrainableParameters, optimizer: torch.optim.Optimizer) -> None:
        self.parameters, self.optimizer, self.group = parameters, optimizer, parameters.group
        names = {id(tensor): name for name, tensor in parameters.local.items()}
        self._order = [names[id(tensor)] for group in optimizer.param_groups for tensor in group["params"]]

    def files(self, pruner: State) -> State:
        """What this process saves, for `Checkpoints.save`."""
        weights = {name: tensor.data for name, tensor in self.parameters.local.items()}
        best = self.parameters.best
        state = {"weights": weights, "best_weights": best, "optimizer": self.optimizer.state_dict()}
        if not (sharded := self.parameters.sharded):
            return state | {"pruner": pruner}

        def marked(name: str, pieces: list[torch.Tensor]) -> Any:
            return Shard(pieces[0], self.parameters.parameters[name].shape) if name in sharded else pieces[0]

        share = self.group.process_rank, self.group.world_size
        return split(self._map_tensors([state], marked) | {"pruner": pruner}, share)

    def restore(self, parts: list[State]) -> None:
        """Loads one set of tensors, complete or only this process's rows, or joins the sets of format 2."""
        sharded, local = self.parameters.sharded, self.parameters.local

        def joined(name: str, pieces: list[torch.Tensor]) -> torch.Tensor:
            saved = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            return self._rows(saved) if name in sharded and len(saved) > len(local[name]) else saved

        state = self._map_tensors(parts, joined) if len(parts) > 1 or sharded else parts[0]
        self.parameters.load(state["weights"])
        self.parameters.best = state["best_weights"]
        self.optimizer.load_state_dict(state["optimizer"])
        for entry in self.optimizer.state.values():
            if getattr(projector := entry.get("projector"), "ortho_matrix", None) is not None:
                projector.ortho_matrix = projector.ortho_matrix.to(self.group.device)  # GaLore's

    def _rows(self, full: torch.Tensor) -> torch.Tensor:
        return rows_of(full, self.group.process_rank, self.group.world_size).clone()

    def _map_tensors(self, parts: list[State], change: Callable[[str, list[torch.Tensor]], Any]) -> State:
        """Joins the parts into one state. `change` gets a parameter's name and each part's tensor for it."""

        def changed(name: str, pieces: list[torch.Tensor]) -> Any:
            return change(name, pieces) if pieces[0].ndim else pieces[0]

        state: State = {
            kind: {name: changed(name, [part[kind][name] for part in parts]) for name in parts[0][kind]}
            for kind in ("weights", "best_weights")
        }
        kept = [part["optimizer"]["state"] for part in parts]
        moments = {
            at: {key: changed(self._order[at], [each[at][key] for each in kept]) for key in entry}
            for at, entry in kept[0].items()
        }
        return state | {"optimizer": parts[0]["optimizer"] | {"state": moments}}
