"""Whether a recipe's training fits a device, and which changes would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from math import inf
from typing import Any, NamedTuple

from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.families.configs import quantization
from lm_assets.models.hardware import host_memory
from lm_assets.models.hardware.costs import Shape, adapts_experts
from lm_assets.models.hardware.precision import may_have_gpu
from lm_assets.models.memory.budget import MemoryBudget
from lm_assets.models.memory.footprint import Footprint
from lm_assets.recipe.schema import Adapter, Train
from lm_assets.recipe.schema.named_model import recipe_of

_SHORTEST_CUT = 128
_PROCESS_COUNTS = [2**power for power in range(1, 11)]


class Device(NamedTuple):
    is_gpu: bool
    memory: float | None
    """The bytes of one GPU, or of the whole host for a CPU. None for a cluster's, which is not asked."""
    host_memory: float = inf

    @classmethod
    def of(cls, resolved: ResolvedRecipe) -> "Device":
        """Where the recipe's jobs run. Without a GPU, this imports no torch."""
        if remote := resolved.backend.remote_device:
            return cls(remote == "gpu", None)
        if may_have_gpu() and (cuda := import_module("torch").cuda).is_available():
            return cls(True, cuda.get_device_properties(0).total_memory, host_memory.total_bytes())
        return cls(False, host_memory.total_bytes())


@dataclass(frozen=True)
class Fit:
    footprint: Footprint
    device: Device
    longest: int
    """The tokens of the longest row, which cannot be divided among micro-batches."""

    @classmethod
    def of(
        cls, resolved: ResolvedRecipe, train: Train, sizes: dict[str, Any], device: Device
    ) -> "Fit | None":
        """`sizes` are the training set's metrics. None for a model whose memory cannot be worked out."""
        recipe = resolved.recipe
        if not (shape := Shape.of(resolved.config)):
            return None
        quantized = "4bit" in (recipe.model.quantize, resolved.pretrained and quantization(resolved.config))
        experts = resolved.quantizes_experts
        footprint = Footprint(
            shape, train, recipe.adapter, device.is_gpu, quantized, experts, _teacher(resolved)
        )
        if largest := sizes.get("largest_image"):
            trained = recipe.images.train if recipe.images else "none"
            footprint = footprint.with_tower(resolved.config, largest, trained)
        longest = sizes.get("length_histogram", {"edges": [sizes["max_length"]]})["edges"][-1]
        longest = min(longest + recipe.objective.sampled_tokens, sizes["max_length"])
        # A pair has a second answer, and a block of text is longer than the documents in it.
        longest *= 1 + (sizes["trained_share"] if recipe.objective.compares else 0)
        block = 0 if sizes.get("has_conversations") else sizes["tokens"] / sizes["train_examples"]
        return cls(footprint, device, round(max(longest, block)))

    @property
    def sharers(self) -> int:
        """How many processes share the device."""
        return 1 if self.device.is_gpu or not self.device.memory else self.footprint.train.processes

    @property
    def limit(self) -> float | None:
        """The bytes that the run may use on the device."""
        wanted = self.footprint.train.memory_gb
        return wanted * 1e9 if wanted else self.device.memory

    @cached_property
    def budget(self) -> MemoryBudget:
        return MemoryBudget(self.footprint, (self.limit or inf) / self.sharers)

    @property
    def on_host(self) -> float:
        """The bytes that the longest row moves to the host."""
        return self.footprint.on_host(self.longest, self.budget.savings(self.longest))

    @property
    def fits(self) -> bool:
        return self.longest <= self.budget.longest_row and self.on_host <= self.device.host_memory

    def refusal(self) -> str:
        """Why it does not fit, with each change that would make it fit."""
        needed, limit = self.budget.peak(self.longest) * self.sharers / 1e9, (self.limit or inf) / 1e9
        has = "`train.memory_gb` allows" if self.footprint.train.memory_gb else "the device has"
        if needed <= limit:
            needed, limit, has = self.on_host / 1e9, self.device.host_memory / 1e9, "the host has"
        remedies = "".join(f"\n- {remedy}" for remedy in self._remedies())
        return (
            f"Training does not fit: with every saving, a row of {self.longest:,} tokens needs about "
            f"{needed:,.1f} GB, and {has} {limit:,.1f} GB. It would fit with any of these:{remedies}"
            f"\n- {needed:,.1f} GB of memory"
        )

    def _remedies(self) -> Iterator[str]:
        run, train = self.footprint, self.footprint.train
        adapter = run.adapter or Adapter()
        changes: dict[str, dict[str, Any]] = {} if run.adapter else {"an `adapter`": {"adapter": adapter}}
        if train.sharding == "none" and not run.quantized:
            in_4_bits = {"adapter": adapter, "quantized": True, "quantized_experts": bool(run.shape.experts)}
            named = "`model.quantize: 4bit`" if run.adapter else "an `adapter` and `model.quantize: 4bit`"
            changes[named] = in_4_bits
        if run.shape.experts and adapts_experts(run.adapter):
            frozen = {"adapter": replace(adapter, ignore=("experts", "gate"))}
            ignoring = "`adapter.ignore: [experts, gate]`"
            changes |= {f"{name}, with {ignoring}": change | frozen for name, change in changes.items()}
            changes[ignoring] = frozen
        if train.optimizer == "adamw":
            changes["`train.optimizer: adamw_8bit`"] = {"train": replace(train, optimizer="adamw_8bit")}
        if train.precision == "fp32":
            changes["`train.precision: bf16`"] = {"train": replace(train, precision="bf16")}
        yield from (name for name, change in changes.items() if self._with(**change).fits)
        for count in (train.processes, *_PROCESS_COUNTS) if run.gpu and not run.quantized else ():
            if (
                count >= train.processes
                and self._with(train=replace(train, processes=count, sharding="fsdp")).fits
            ):
                yield f"`train.sharding: fsdp` on {count} GPUs"
                break
        on_host = run.on_host(1, self.budget.means[-1])
        if (
            cut := int(min(self.budget.longest_row, self.device.host_memory / (on_host or 1)))
        ) >= _SHORTEST_CUT:
            yield f"`data.max_length: {cut}`, which cuts longer rows"

    def _with(self, **changes: Any) -> "Fit":
        return replace(self, footprint=replace(self.footprint, **changes))


def _teacher(resolved: ResolvedRecipe) -> Shape | None:
    """The model that shares the device with the one in training: a teacher, or a local judge."""
    objective = resolved.recipe.objective
    key, model = ("teacher", objective.teacher) if objective.teacher else ("judge", objective.judge)
    if name := recipe_of(model):
        return Shape.of(ResolvedRecipe(resolved.store, name).config)
    if isinstance(model, str):
        return Shape.of(ModelFiles(resolved.store, f"objective.{key}", model).config)
    return None
