"""The weights that a rank trains, and their optimizer: all of a tensor, or its rows of a sharded one."""

from typing import Any

import torch

from lm_assets.models.sharding import is_sharded, local, rows_of
from lm_assets.recipe.schema import Train
from lm_assets.training.optimizers import create_optimizer
from lm_assets.training.ranks import Ranks

State = dict[str, Any]


class Weights:
    def __init__(self, model: Any, train: Train, ranks: Ranks) -> None:
        self.train, self.ranks = train, ranks
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.held = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.sharded = {name for name, parameter in self.parameters.items() if is_sharded(parameter)}
        self.optimizer = create_optimizer(model, list(self.held.values()), train)
        self.best: dict[str, torch.Tensor] = {}
        names = {id(tensor): name for name, tensor in self.held.items()}
        self._order = [
            names[id(tensor)] for group in self.optimizer.param_groups for tensor in group["params"]
        ]

    def sum_gradients(self) -> None:
        for name, held in self.held.items():
            gradient = self.parameters[name].grad
            # Without one, it had no part in this rank's examples.
            held.grad = torch.zeros_like(held) if gradient is None else local(gradient)
        self.ranks.add_up([held.grad for name, held in self.held.items() if name not in self.sharded])

    def clip(self) -> torch.Tensor:
        """Returns the norm that the whole gradient had."""

        def squared(names: list[str]) -> torch.Tensor:
            gradients: list[Any] = [self.held[name].grad for name in names]
            return torch.nn.utils.get_total_norm(gradients, foreach=True).square()

        total = squared(whole) if (whole := [n for n in self.held if n not in self.sharded]) else 0.0
        if self.sharded:
            self.ranks.add_up([split := squared(sorted(self.sharded))])
            total = total + split
        norm: Any = total**0.5
        if self.train.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.held.values(), self.train.max_grad_norm, norm, True)
        return norm

    def update(self, rate: float, broken: torch.Tensor) -> None:
        """Changes nothing where `broken` is true. The fused optimizer reads that on the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = broken.float()  # type: ignore[attr-defined]
        elif broken:
            return
        self.optimizer.step()

    def forget_gradients(self) -> None:
        for tensor in (*self.parameters.values(), *self.held.values()):
            tensor.grad = None

    def mark_best(self) -> None:
        self.best = {name: held.detach().to("cpu", copy=True) for name, held in self.held.items()}

    def load(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            self.held[name].data.copy_(value)

    def state(self, in_parts: bool) -> State:
        """In parts, this is the rank's rows of every tensor, sharded or not."""
        weights = {name: held.data for name, held in self.held.items()}
        state = {"weights": weights, "best_weights": self.best, "optimizer": self.optimizer.state_dict()}
        if not in_parts:
            return state
        return self._each([state], lambda name, own: own[0] if name in self.sharded else self._rows(own[0]))

    def restore(self, parts: list[State]) -> None:
        """The parts may come from any number of ranks."""

        def joined(name: str, pieces: list[torch.Tensor]) -> torch.Tensor:
            whole = torch.cat(pieces)
            return self._rows(whole) if name in self.sharded else whole

        state = self._each(parts, joined) if len(parts) > 1 or self.sharded else parts[0]
        self.load(state["weights"])
        self.best = state["best_weights"]
        self.optimizer.load_state_dict(state["optimizer"])
        for kept in self.optimizer.state.values():
            if getattr(projector := kept.get("projector"), "ortho_matrix", None) is not None:
                projector.ortho_matrix = projector.ortho_matrix.to(self.ranks.device)  # GaLore's

    def _rows(self, whole: torch.Tensor) -> torch.Tensor:
        return rows_of(whole, self.ranks.rank, self.ranks.size).clone()

    def _each(self, parts: list[State], change: Any) -> State:
        def changed(name: str, pieces: list[torch.Tensor]) -> torch.Tensor:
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
