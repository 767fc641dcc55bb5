"""The exports."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Merged(Section):
    """The result folded into a plain model."""

    VERSION_2: ClassVar = {"dtype": "base"}

    dtype: Literal["fp32", "base", "bf16", "fp16"] = "fp32"
    """The number format of the weights. `base` is that of the model that was trained from."""


@dataclass(frozen=True)
class Gguf(Section):
    """The export for llama.cpp and Ollama."""

    quantize: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m"] = "q8_0"
    """The number format of the weights."""


@dataclass(frozen=True)
class Hub(Section):
    """An upload to the Hugging Face Hub. The token comes from `hf auth login`, or from HF_TOKEN."""

    repo: str
    """The repository, as `OWNER/NAME`. It is created if it must be."""
    private: bool = True
    """An existing repository that is otherwise is refused."""
    asset: (
        Literal["lora_adapter", "serving_adapter", "trained_model", "merged_model", "gguf_model"] | None
    ) = None
    """What to upload. Defaults to the plain transformers model."""
    checkpoints: bool = False
    """Also uploads the checkpoints that `train.keep_checkpoints` kept."""
