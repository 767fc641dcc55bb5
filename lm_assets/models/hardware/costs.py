"""What training will cost, by arithmetic on a model's config. Nothing here imports torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lm_assets.models.families.configs import expert_count, text_config
from lm_assets.models.families.layer_names import is_within
from lm_assets.recipe.schema import Adapter

# 512 takes a fifth less memory, but is 3% to 9% slower, and loses most of the gain of two streams.
CPU_MICRO_BATCH = 1024
# Their forward passes change nothing in the model, and their logits are the head's output as it is.
PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# A micro-batch's hidden values in one layer. With fewer, two streams would wait for Python's lock.
_LEAST_IN_STREAM = 100_000
# The same, in all its layers. A second stream of this size takes 1 to 2 GB.
_MOST_IN_STREAM = 36_000_000
RUNTIME_BYTES = 0.6e9
"""Python with torch and transformers loaded, or a GPU's context."""
# Their MLPs and norms have kernels that keep less for the backward pass.
_FUSED_TYPES = (*PLAIN_TYPES, "granite", "gemma", "gemma2", "gemma3_text", "gemma4_text")
_WITH_OUTPUT_NORMS = ("gemma2", "gemma3_text", "gemma4_text")
_WITH_HEAD_NORMS = ("qwen3", "qwen3_moe", "gemma3_text", "gemma4_text")
_LOGITS_ON_GPU = 1 << 28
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
    model_type: str
    layers: int
    width: int
    heads: int
    attention_width: int
    key_width: int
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
        return cls(config["model_type"], layers, width, heads, wide, narrow, vocabulary, tied, linear, routed)

    @property
    def matrices(self) -> list[Matrix]:
        return self.linear + self.experts

    @property
    def fusable(self) -> bool:
        return self.model_type in _FUSED_TYPES

    @cached_property
    def inner(self) -> float:
        """The width that a token has inside a block's MLP, over all the experts that it is sent to."""
        outputs = sum(m.outputs * m.used for m in self.matrices) / self.layers
        in_attention = self.attention_width + 2 * self.key_width + self.width
        back_to_width = self.width * (self.experts[0].used / self.layers if self.experts else 1)
        return max(outputs - in_attention - back_to_width, 0) / (1 if self.model_type in _UNGATED else 2)

    @property
    def share_in_mlp(self) -> float:
        """The share of a token's products with weights that a dense MLP takes."""
        return 0 if self.experts else min(3 * self.inner * self.width * self.layers / self.active, 1)

    @property
    def further_norms(self) -> int:
        """The widths of what a block normalizes besides the inputs of its attention and its MLP."""
        heads = (self.attention_width + self.key_width) * (self.model_type in _WITH_HEAD_NORMS)
        return heads + 2 * self.width * (self.model_type in _WITH_OUTPUT_NORMS)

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


def stream_tokens(shape: Shape | None) -> range:
    """The sizes of micro-batch that a CPU runs two of at once."""
    if not shape or shape.model_type not in PLAIN_TYPES:
        return range(0)
    return range(_LEAST_IN_STREAM // shape.width, _MOST_IN_STREAM // (shape.layers * shape.width))


def head_rows(gpu: bool, vocabulary: int, trained: bool) -> int:
    """The rows that go through the head at once. A trained head adds a whole gradient for each chunk."""
    if gpu:
        return min(2048, max(_LOGITS_ON_GPU // vocabulary // 256, 1) * 256)
    return 1024 if trained else 256
