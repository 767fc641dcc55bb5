"""What training will cost, by arithmetic on a model's config. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

from lm_assets.recipe.schema import Adapter, Train

CPU_MICRO_BATCH = 1024
# Python with torch and transformers loaded, or a GPU's context.
_RUNTIME_BYTES = 0.6e9
# An allocator holds this much for each byte of activations that is in use.
_SLACK = 1.3
_UNGATED = ("gpt2", "gpt_neox", "gptj", "bloom", "opt", "phi", "falcon", "starcoder2", "gpt_bigcode")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    tied: bool
    matrices: list[tuple[int, int]]
    """The inputs and outputs of each linear layer in a block: q, k, v, o, then the MLP's."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape | None":
        """None unless the config describes a dense transformer."""
        config = config | config.get("text_config", {})

        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        layers, width = first("num_hidden_layers", "n_layer"), first("hidden_size", "n_embd", "n_embed")
        heads, vocabulary = first("num_attention_heads", "n_head"), first("vocab_size")
        experts = first("num_local_experts", "num_experts", "n_routed_experts")
        if (
            not (layers and width and heads and vocabulary)
            or experts
            or config["model_type"] == "shared_llama"
        ):
            return None
        head = first("head_dim") or width // heads
        wide, narrow = heads * head, (first("num_key_value_heads") or heads) * head
        inner = first("intermediate_size", "n_inner", "ffn_dim") or 4 * width
        mlp = [(width, inner)] * (1 if config["model_type"] in _UNGATED else 2) + [(inner, width)]
        matrices = [(width, wide), (width, narrow), (width, narrow), (wide, width), *mlp]
        return cls(layers, width, heads, vocabulary, config.get("tie_word_embeddings", True), matrices)

    @property
    def in_blocks(self) -> int:
        return self.layers * sum(inputs * outputs for inputs, outputs in self.matrices)

    @property
    def in_head(self) -> int:
        return self.width * self.vocabulary

    @property
    def parameters(self) -> int:
        return self.in_blocks + self.in_head * (1 if self.tied else 2)


def operations_per_token(shape: Shape, lora: bool, length: float, trained_share: float) -> float:
    """Two for each weight forward, two backward, and two more where the weight is trained."""
    attention = 6 * shape.layers * shape.matrices[0][1] * length
    return (4 if lora else 6) * (shape.in_blocks + shape.in_head * trained_share) + attention


def memory_bytes(
    shape: Shape,
    train: Train,
    adapter: Adapter | None,
    quantized: bool,
    tokens: float,
    length: float,
    gpu: bool,
) -> float:
    """The peak of one process, with micro-batches of `tokens` and examples of about `length`."""
    size = 2 if train.precision == "bf16" else 4
    held = shape.parameters
    if train.sharding == "fsdp":
        held -= shape.in_blocks * (train.processes - 1) // train.processes
    moments = 2 if train.optimizer == "adamw_8bit" else 8
    if adapter:
        factors = shape.layers * adapter.rank * sum(map(sum, shape.matrices))
        weights = size * held - (size - 0.56) * shape.in_blocks * quantized + (8 + moments + size) * factors
    else:  # In bf16, the backward pass also needs a rounded copy of each weight.
        weights = (8 + moments + 2 * (size == 2)) * held + 2 * 4 * shape.in_head
        weights -= moments * shape.in_blocks * (train.optimizer == "galore")

    outputs = sum(outputs for _, outputs in shape.matrices)
    kept: float = size * (outputs + 3 * shape.width)
    if not adapter or adapter.dropout or adapter.type in ("dora", "adalora") or quantized:
        kept += size * sum(inputs for inputs, _ in shape.matrices) + 16 * shape.width  # Blocks are not fused.
    if adapter and adapter.type == "dora":
        kept += 2 * size * outputs  # The base's and the adapter's outputs, each to be scaled.
    if size == 2 and not gpu:
        kept += size * shape.heads * min(length, 512)  # Attention's weights.
    per_token = shape.layers * kept
    if train.gradient_checkpointing:
        per_token = 2 * kept + shape.layers * 4 * shape.width
    logits = shape.vocabulary * (2048 * 8 if gpu else (256 if adapter else 1024) * 3 * size)
    return _RUNTIME_BYTES + weights + _SLACK * per_token * tokens + logits
