"""One process's peak memory in training, by arithmetic on a model's config. Nothing here imports torch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from lm_assets.models.hardware.costs import RUNTIME_BYTES, Shape, adapts_experts, head_rows
from lm_assets.models.vision.costs import TowerShape
from lm_assets.recipe.schema import Adapter, Train

TILE_TOKENS = {"cpu": 1024, "cuda": 4096}
# An allocator holds this much for each byte of activations that is in use.
_SLACK_ON_CPU, _SLACK_ON_GPU = 1.2, 1.06
# In bf16, a CPU keeps a kernel for each shape of product that it meets: 1,024 of them, or half as many
# where memory is short.
_KERNEL_BYTES = 0.25e9
# Four bits, and an fp32 scale for every 64 weights.
_NF4_BYTES = 0.5625
# Flash attention's deterministic backward pass keeps one fp32 sum of a head for each of a GPU's processors.
_PROCESSORS = 132


class Savings(NamedTuple):
    """The means by which one micro-batch saves memory. Of two, the greater saves more and is slower."""

    recomputed: int = 0
    """How many blocks, from the first, keep only their input and run again in the backward pass."""
    tiled: bool = False
    """Whether the MLPs and norms take a few tokens at a time."""
    offloaded: bool = False
    """Whether the recomputed blocks' inputs wait in the host's memory."""

    def describe(self, blocks: int) -> list[str]:
        count = "all" if self.recomputed >= blocks else f"{self.recomputed} of"
        means = {
            f"recomputing {count} {blocks} blocks": self.recomputed,
            "the MLP and norms in tiles": self.tiled,
            "checkpoints moved to the host": self.offloaded,
        }
        return [words for words, is_used in means.items() if is_used]


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    train: Train
    """With the precision that `auto` resolves to."""
    adapter: Adapter | None
    gpu: bool
    quantized: bool = False
    quantized_experts: bool = False
    teacher: Shape | None = None
    tower: float = 0
    """The bytes that a vision tower takes, where there are images."""

    def with_tower(self, config: dict[str, Any], largest_image: int, trained: str) -> "Footprint":
        """With the model's tower, for images of up to this many placeholders and this `images.train`."""
        tower = TowerShape.of(config).memory(largest_image, self.train.precision, trained, bool(self.adapter))
        return replace(self, tower=tower)

    def peak(self, tokens: int, savings: Savings) -> float:
        """The bytes that training takes, with a micro-batch of this many tokens."""
        layers, recomputed = self.shape.layers, min(savings.recomputed, self.shape.layers)
        in_tile = self._in_tile(tokens, savings)
        block = tokens * self._kept_by_attention + in_tile * self._kept_by_mlp + self._kept_apart(tokens)
        inputs = 0 if savings.offloaded else recomputed * tokens * self._state
        kept, states = (layers - recomputed) * block, tokens * self._state
        # The head runs beside the kept activations, and a recomputed block once they are freed.
        at_head = kept + 4 * states + self._logits
        in_mlp = max(kept, block) + 3 * states + in_tile * self._in_mlp_backward
        in_attention = max(kept, block) - in_tile * self._kept_by_mlp + tokens * self._in_attention_backward
        activations = self._slack * (inputs + max(at_head, in_mlp, in_attention) + self._in_teacher(tokens))
        return self._frozen + self._trained + max(activations - self._late_gradients, 0)

    def forward_peak(self, tokens: int, savings: Savings) -> float:
        """The same for a pass with no gradient, in which each layer's input is also read in fp32."""
        wide = 3 * self._size + 12
        activations = (
            self._in_tile(tokens, savings) * self.shape.inner * wide + tokens * self.shape.width * wide
        )
        return self._frozen + self._slack * activations

    def on_host(self, tokens: int, savings: Savings) -> float:
        """The bytes of offloaded checkpoints."""
        return savings.offloaded * self.shape.layers * tokens * self._state

    @property
    def kernels(self) -> float:
        """The bytes that `peak` counts for a CPU's cached kernels. With memory to spare they double."""
        return _KERNEL_BYTES if self.train.precision == "bf16" and not self.gpu else 0

    def _in_tile(self, tokens: int, savings: Savings) -> int:
        """The tokens that an MLP has at once. Experts are never tiled, since their router counts them all."""
        is_tiled = savings.tiled and not self.shape.experts
        return min(tokens, TILE_TOKENS["cuda" if self.gpu else "cpu"]) if is_tiled else tokens

    @property
    def _size(self) -> int:
        return 4 if self.train.precision == "fp32" else 2

    @property
    def _slack(self) -> float:
        return _SLACK_ON_GPU if self.gpu else _SLACK_ON_CPU

    @property
    def _is_sharded(self) -> bool:
        return self.train.sharding == "fsdp"

    @property
    def _held(self) -> float:
        return self.shape.parameters / (self.train.processes if self._is_sharded else 1)

    @property
    def _state(self) -> int:
        """A token's hidden state between blocks, which is in fp32 where the weights are."""
        return self.shape.width * (self._size if self.adapter or self._is_sharded else 4)

    @cached_property
    def _frozen(self) -> float:
        """What is held before any gradient: the runtime, the weights, and what they are expanded into."""
        shape, size = self.shape, self._size
        total = RUNTIME_BYTES + (size * self.teacher.parameters if self.teacher else 0)
        total += self.kernels + self.tower
        total += (size if self.adapter else 4) * self._held
        if self.quantized:
            total -= (size - _NF4_BYTES) * (shape.in_blocks - shape.in_experts)
            total += size * max(m.inputs * m.outputs for m in shape.linear)
        if self.quantized_experts:
            total += size * shape.in_experts / shape.layers - (size - _NF4_BYTES) * shape.in_experts
        if self._is_sharded:  # The head, the block that runs, and the next one.
            total += size * (shape.in_head + 2 * shape.in_blocks / shape.layers)
        return total

    @cached_property
    def _trained(self) -> float:
        """Gradients, the optimizer's state and rounded copies, and an adapter's own weights."""
        shape, size, optimizer = self.shape, self._size, self.train.optimizer
        moments = 2 if optimizer == "adamw_8bit" else 8
        if adapter := self.adapter:
            adapted = shape.matrices if adapts_experts(adapter) else shape.linear
            total: float = (
                (8 + moments + size) * adapter.rank * sum((m.inputs + m.outputs) * m.held for m in adapted)
            )
            if adapter.eva.precondition:
                total += 4 * adapter.stored_components * shape.layers * sum(shape.distinct_inputs)
            whole = sum(any(part in name for name in adapter.also_train) for part in ("embed", "head"))
            gradient_of_experts = 4 / 3 * size * shape.in_experts / shape.layers * adapts_experts(adapter)
            return total + (12 + moments) * shape.in_head * whole + gradient_of_experts
        share, outside = self._held / shape.parameters, shape.parameters - shape.in_blocks
        total = (4 + moments) * self._held
        total -= moments * shape.in_blocks * share * (optimizer == "galore")
        total -= moments / 2 * (shape.in_blocks - shape.in_experts) * share * (optimizer == "muon")
        if (
            self._is_sharded
        ):  # The embedding and head are whole, and so is a block's gradient as it is reduced.
            return total + 8 * outside - size * shape.in_head + (size + 4) * shape.in_blocks / shape.layers
        return total + 2 * 4 * shape.in_head + 2 * (size == 2) * shape.parameters

    @property
    def _late_gradients(self) -> float:
        """With one row for each process, the blocks' and the embedding's come as activations are freed."""
        if self.adapter or not self._is_sharded or self.train.batch_size > self.train.processes:
            return 0
        return 4 * (self._held + self.shape.in_head)

    @property
    def _has_fused_layers(self) -> bool:
        return bool(
            self.adapter and not self.adapter.dropout and self.adapter.type not in ("dora", "adalora")
        )

    @property
    def _has_fused_blocks(self) -> bool:
        return self._has_fused_layers and self.shape.fusable

    @property
    def _copies_of_outputs(self) -> int:
        """DoRA keeps the base's and the adapter's outputs, each to be scaled."""
        return 2 * bool(self.adapter and self.adapter.type == "dora")

    @cached_property
    def _kept_by_attention(self) -> float:
        """What a block keeps of each token for its backward pass, apart from its MLP's."""
        shape, size = self.shape, self._size
        projected = shape.attention_width + 2 * shape.key_width
        kept = size * (4 * shape.width + projected + shape.attention_width + shape.further_norms)
        if not self._has_fused_layers:  # Each layer keeps a copy of its input, and each norm two.
            kept += 16 * shape.width + 6 * shape.further_norms
        elif not self._has_fused_blocks:  # A norm keeps its input in fp32.
            kept += (4 - size) * (2 * shape.width + shape.further_norms)
        return kept + size * self._copies_of_outputs * (projected + shape.width)

    @property
    def _kept_by_mlp(self) -> float:
        """Experts in 4 bits always run again in the backward pass."""
        return 0 if self.quantized_experts else self._mlp_activations

    @cached_property
    def _mlp_activations(self) -> float:
        shape = self.shape
        routed = 3 * shape.width * shape.experts[0].used / shape.layers if shape.experts else 0
        return self._size * (
            shape.inner * ((2 if self._has_fused_blocks else 4) + 2 * self._copies_of_outputs) + routed
        )

    def _kept_apart(self, tokens: int) -> float:
        """What a block keeps that is not in proportion to its tokens."""
        shape, size = self.shape, self._size
        # On a CPU, attention in 16 bits keeps its weights for rows of up to 512 tokens.
        scores = (
            size * shape.heads * min(tokens, 512) * min(tokens, 1024) if size == 2 and not self.gpu else 0
        )
        # peft adds the adapter to a copy of the experts.
        has_copy = adapts_experts(self.adapter) and not self.quantized_experts
        return scores + size * shape.in_experts / shape.layers * has_copy

    @property
    def _in_mlp_backward(self) -> float:
        inner = self._size * self.shape.inner
        return self._mlp_activations + inner if self.quantized_experts else 5 * inner

    @property
    def _in_attention_backward(self) -> float:
        shape = self.shape
        sums = 4 * shape.attention_width * (-(-_PROCESSORS // shape.heads) if self.gpu else 1)
        return sums + self._size * (4 * shape.attention_width + 2 * shape.key_width)

    @property
    def _logits(self) -> float:
        """A chunk of them, its gradient, and what the loss works in. Capping them takes another copy."""
        rows = head_rows(self.gpu, self.shape.vocabulary, trained=not self.adapter)
        return rows * self.shape.vocabulary * (3 + self.shape.model_type.startswith("gemma")) * self._size

    def _in_teacher(self, tokens: int) -> float:
        return tokens * self._size * (3 * self.teacher.inner + 6 * self.teacher.width) if self.teacher else 0
