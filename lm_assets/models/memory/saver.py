"""Makes a model recompute, tile and offload, as far as each micro-batch needs to fit."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lm_assets.models.hardware.memory import release_gaps_near_limit
from lm_assets.models.memory.budget import MemoryBudget, means_in_order
from lm_assets.models.memory.footprint import TILE_TOKENS, Savings
from lm_assets.progress import Log

Forward = Callable[..., Any]

# Where memory ran out, it would also for a micro-batch of this share of the size.
_NEARLY = 0.8


class _Wrapped(partial[Any]):
    """A module's forward with a saving around it."""


class MemorySaver:
    """It saves nothing until it is given a budget, is told to recompute, or memory runs out."""

    def __init__(self, decoder: Any) -> None:
        self.budget: MemoryBudget | None = None
        self._always_recompute = False
        self._log: Log = lambda line: None
        self.strongest = Savings()
        """The most that any micro-batch has saved."""
        self.tile: slice | None = None
        """While an MLP runs on a tile, that tile's positions in the micro-batch."""
        self.tokens = 0
        """The size of the last micro-batch."""
        self._decoder, self._current = decoder, Savings()
        self._floors: dict[float, Savings] = {}
        self._lock = threading.Lock()

    def follow(self, budget: MemoryBudget | None, always_recompute: bool, log: Log) -> None:
        self.budget, self._always_recompute, self._log = budget, always_recompute, log

    @cached_property
    def blocks(self) -> list[Any]:
        modules = list(self._decoder.modules())
        stacks = [module for module in modules if isinstance(module, nn.ModuleList)]
        marked = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        return marked or list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))

    def prepare(self, tokens: int) -> None:
        """Chooses the savings for the next forward pass and its backward pass."""
        wanted = [floor for least, floor in self._floors.items() if tokens >= least]
        wanted += [self.budget.savings(tokens)] if self.budget else []
        wanted += [Savings(len(self.blocks))] if self._always_recompute else []
        with self._lock:
            self._current, self.tokens = max(wanted, default=Savings()), tokens
            if any(self._current):
                self._wrap()
            if self._current > self.strongest and (torch.is_grad_enabled() or self._current.tiled):
                self._announce()

    def save_more(self) -> bool:
        """After memory ran out, takes the next means for batches like the last. False if none is left."""
        means = means_in_order(len(self.blocks), self._decoder.device.type == "cuda", always_recompute=True)
        if stronger := next((savings for savings in means if savings > self._current), None):
            self._floors[_NEARLY * self.tokens] = stronger
        return stronger is not None

    def _announce(self) -> None:
        self.strongest = self._current
        if self._always_recompute and not self._current.tiled:
            return
        within = f" in {self.budget.limit / 1e9:,.1f} GB" if self.budget else ""
        means = "; ".join(self._current.describe(len(self.blocks)))
        self._log(f"To fit {self.tokens:,} tokens at once{within}: {means}.")

    def _wrap(self) -> None:
        """It is called for each micro-batch, since fusing a module replaces its forward."""
        for number, block in enumerate(self.blocks):
            if not isinstance(block.forward, _Wrapped):
                block.forward = _Wrapped(self._run_block, number, block.forward)
        for module in self._tileable if self._current.tiled else ():
            if not isinstance(module.forward, _Wrapped):
                module.forward = _Wrapped(self._run_in_tiles, module.forward)

    @cached_property
    def _tileable(self) -> list[Any]:
        """The MLPs and norms that treat each token by itself, and that lie in no other."""
        chosen: dict[str, Any] = {}
        for name, module in self._decoder.named_modules():
            inside = " ".join(f"{key} {type(part).__name__}" for key, part in module.named_modules()).lower()
            if (
                type(module).__name__.endswith(("MLP", "RMSNorm"))
                and not any(word in inside for word in ("expert", "router", "conv"))
                and "expert" not in name
                and not name.startswith(tuple(chosen))
            ):
                chosen[f"{name}."] = module
        return list(chosen.values())

    def _run_block(self, number: int, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
        def run(*arguments: Any) -> Any:
            if any(self._current) and self._decoder.device.type == "cpu":
                release_gaps_near_limit()
            return forward(*arguments, **options)

        if number >= self._current.recomputed or not torch.is_grad_enabled():
            return run(*arguments)
        with save_on_cpu() if self._current.offloaded else nullcontext():
            return checkpoint(run, *arguments, use_reentrant=False)

    def _run_in_tiles(self, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
        if not self._current.tiled or options or len(arguments) != 1:
            return forward(*arguments, **options)
        x, width = arguments[0], self._decoder.get_input_embeddings().embedding_dim
        rows = max(TILE_TOKENS.get(x.device.type, TILE_TOKENS["cpu"]) * width // x.shape[-1], 1)
        if x.numel() <= rows * x.shape[-1]:
            return forward(x)
        run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
        outputs = []
        try:
            for number, tile in enumerate(x.reshape(1, -1, x.shape[-1]).split(rows, 1)):
                self.tile = slice(number * rows, number * rows + tile.shape[1])
                outputs.append(run(tile))
        finally:
            self.tile = None
        return torch.cat(outputs, 1).view(*x.shape[:-1], -1)
