"""What training will cost, by arithmetic on a model's config. Nothing here imports torch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_assets.models.families.configs import expert_count, text_config
from lm_assets.models.families.layer_names import is_within
from lm_assets.recipe.schema import Adapter, Train

CPU_MICRO_BATCH = 1024
# Their forward passes change nothing in the model, and their logits are the head's output as it is.
PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# A micro-batch's hidden values in one layer. With fewer, two streams would wait for Python's lock.
_LEAST_IN_STREAM = 100_000
# The same, in all its layers. A second stream of this size takes 1 to 2 GB.
_MOST_IN_STREAM = 36_000_000
RUNTIME_BYTES = 0.6e9
"""Python with torch and transformers loaded, or a GPU's context."""
# An allocator holds this much for each byte of activations that is in use.
_SLACK = 1.3
# In bf16, a CPU keeps a kernel for each shape of product that it meets, up to a limit.
_KERNEL_BYTES, _STEPS_TO_FILL = 0.55e9, 33
_UNGATED = ("gpt2", "gpt_neox", "gptj", "bloom", "opt", "phi", "falcon", "starcoder2", "gpt_bigcode")


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    held: int
    """How many of it the model has."""
    used: int
    """How many of those a token goes through."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    attention_width: int
    vocabulary: int
    tied: bool
    linear: list[Matrix]
    experts: list[Matrix]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape | None":
        """None unless the config describes a transformer. A hybrid's layers all count as attention."""
        experts, config = expert_count(config), text_config(config)

        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        def each(count: int, shapes: list[tuple[int, int]], held: int = 1, used: int = 1) -> list[Matrix]:
            return [Matrix(*shape, count * held, count * used) for shape in shapes if count and all(shape)]

        def mlp(inner: int) -> list[tuple[int, int]]:
            return [(width, inner)] * (1 if config["model_type"] in _UNGATED else 2) + [(inner, width)]

        layers, width = first("num_hidden_layers", "n_layer"), first("hidden_size", "n_embd", "n_embed")
        heads, vocabulary = first("num_attention_heads", "n_head"), first("vocab_size")
        if not (layers and width and heads and vocabulary) or config["model_type"] == "shared_llama":
            return None
        head = first("v_head_dim", "head_dim") or width // heads
        wide, narrow = heads * head, (first("num_key_value_heads") or heads) * head
        attention = [(width, wide), (width, narrow), (width, narrow), (wide, width)]
        if latent := first("kv_lora_rank"):
            plain, turned, low = first("qk_nope_head_dim"), first("qk_rope_head_dim"), first("q_lora_rank")
            attention[:3] = [(width, low), (low or width, heads * (plain + turned)), (width, latent + turned)]
            attention.append((latent, heads * plain + wide))
        inner = first("intermediate_size", "n_inner", "ffn_dim") or 4 * width
        small = first("moe_intermediate_size") or inner
        sparse = _sparse_layers(config, layers) if experts else 0
        shared = first("shared_expert_intermediate_size", "shared_intermediate_size")
        shared = shared or small * first("n_shared_experts", "num_shared_experts")
        linear = each(layers, attention) + each(layers - sparse, mlp(first("intermediate_size_mlp") or inner))
        linear += each(sparse, [(width, experts), *mlp(shared)])
        per_token = first("num_experts_per_tok", "top_k_experts", "moe_k") or 1
        routed = each(sparse, mlp(small), experts, per_token)
        tied = config.get("tie_word_embeddings", True)
        return cls(layers, width, heads, wide, vocabulary, tied, linear, routed)

    @property
    def matrices(self) -> list[Matrix]:
        return self.linear + self.experts

    @property
    def distinct_inputs(self) -> list[int]:
        """The widths of the inputs that a block's linear layers have between them."""
        return [self.width, self.width, self.attention_width, max(m.inputs for m in self.linear)]

    @property
    def in_blocks(self) -> int:
        return sum(m.inputs * m.outputs * m.held for m in self.matrices)

    @property
    def in_experts(self) -> int:
        return sum(m.inputs * m.outputs * m.held for m in self.experts)

    @property
    def active(self) -> int:
        """The weights in blocks that one token meets."""
        return sum(m.inputs * m.outputs * m.used for m in self.matrices)

    @property
    def in_head(self) -> int:
        return self.width * self.vocabulary

    @property
    def parameters(self) -> int:
        return self.in_blocks + self.in_head * (1 if self.tied else 2)


def _sparse_layers(config: dict[str, Any], layers: int) -> int:
    """How many layers have experts."""
    if kinds := config.get("mlp_layer_types"):
        return sum(kind != "dense" for kind in kinds)
    steps = (
        config.get(key) for key in ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")
    )
    dense = config.get("first_k_dense_replace") or config.get("num_dense_layers") or 0
    return max(layers - dense - len(config.get("mlp_only_layers") or ()), 0) // next(filter(None, steps), 1)


def adapts_experts(adapter: Adapter | None) -> bool:
    if not adapter or adapter.type in ("dora", "adalora"):
        return False
    names = [f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")]
    named = not adapter.targets or any(is_within(name, adapter.targets) for name in names)
    return named and not is_within("mlp.experts", adapter.ignore)


def operations_per_token(shape: Shape, lora: bool, length: float, trained_share: float) -> float:
    """Floating-point operations: two for each weight forward, two backward, two more if it is trained."""
    attention = 6 * shape.layers * shape.attention_width * length
    return (4 if lora else 6) * (shape.active + shape.in_head * trained_share) + attention


def forward_operations(shape: Shape, length: float, scored_share: float) -> float:
    """The floating-point operations of a forward pass, for each token."""
    return 2 * (shape.active + shape.in_head * scored_share + shape.layers * shape.attention_width * length)


def svd_operations(shape: Shape, tokens: int, length: float, memory_gb: float) -> float:
    """EVA's operations: the model's passes, and each distinct input's Gram matrix and eigenvectors."""
    inputs = shape.distinct_inputs
    squares, cubes = (shape.layers * sum(width**power for width in inputs) for power in (2, 3))
    passes = math.ceil(4 * squares / (memory_gb * 1e9))
    return tokens * (passes * forward_operations(shape, length, 0) + 2 * squares) + 10 * cubes


def stream_tokens(config: dict[str, Any]) -> range:
    """The sizes of micro-batch that a CPU runs two of at once."""
    if config.get("model_type") not in PLAIN_TYPES or not (shape := Shape.of(config)):
        return range(0)
    return range(_LEAST_IN_STREAM // shape.width, _MOST_IN_STREAM // (shape.layers * shape.width))


def kernel_cache_bytes(train: Train, steps: int | None, gpu: bool) -> float:
    filled = min((steps or _STEPS_TO_FILL) / _STEPS_TO_FILL, 1)
    return _KERNEL_BYTES * filled if train.precision == "bf16" and not gpu else 0


def memory_bytes(
    shape: Shape,
    train: Train,
    adapter: Adapter | None,
    quantized: bool,
    tokens: float,
    length: float,
    gpu: bool,
) -> float:
    """One process's peak memory, with micro-batches of `tokens` and examples of about `length`."""
    size = 4 if train.precision == "fp32" else 2
    held, gathered = shape.parameters, 0
    if train.sharding == "fsdp":
        held //= train.processes
        # The head is gathered while it runs. So is a trained embedding, and both have a full gradient.
        gathered = size * shape.in_head if adapter else 8 * (shape.parameters - shape.in_blocks)
    moments = 2 if train.optimizer == "adamw_8bit" else 8
    if adapter:
        adapted = shape.matrices if adapts_experts(adapter) else shape.linear
        factors = adapter.rank * sum((m.inputs + m.outputs) * m.held for m in adapted)
        rounded = (shape.in_blocks - shape.in_experts) * quantized
        weights = size * held - (size - 0.56) * rounded + (8 + moments + size) * factors
        if adapts_experts(adapter):
            # peft adds the adapter to a copy of the experts, which is kept, and gets a gradient.
            copies = 1 + (1 if train.gradient_checkpointing else shape.layers)
            weights += size * shape.in_experts * copies / shape.layers
    else:  # In bf16, the backward pass also needs a rounded copy of each weight.
        weights = (8 + moments + 2 * (size == 2)) * held + 2 * 4 * shape.in_head
        weights -= moments * shape.in_blocks * (train.optimizer == "galore")
        weights -= moments / 2 * (shape.in_blocks - shape.in_experts) * (train.optimizer == "muon")

    outputs = sum(m.outputs * m.used for m in shape.matrices) / shape.layers
    kept: float = size * (outputs + 3 * shape.width)
    if not adapter or adapter.dropout or adapter.type in ("dora", "adalora") or quantized or shape.experts:
        # Blocks are not fused.
        kept += size * sum(m.inputs * m.used for m in shape.matrices) / shape.layers + 16 * shape.width
    if adapter and adapter.type == "dora":
        kept += 2 * size * outputs  # The base's and the adapter's outputs, each to be scaled.
    if size == 2 and not gpu:
        kept += size * shape.heads * min(length, 512)  # Attention's weights.
    per_token = shape.layers * kept
    if train.gradient_checkpointing:
        per_token = 2 * kept + shape.layers * 4 * shape.width
    logits = shape.vocabulary * (2048 * 8 if gpu else (256 if adapter else 1024) * 3 * size)
    return RUNTIME_BYTES + weights + gathered + _SLACK * per_token * tokens + logits
