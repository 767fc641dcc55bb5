"""The exports."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Merged(Section):
    """The export of the result as a plain transformers model."""

    dtype: Literal["fp32", "base", "bf16", "fp16"] = "base"
    """The number format of the weights. `base` uses the same format as the base model."""


@dataclass(frozen=True)
class Gguf(Section):
    """The export for llama.cpp and Ollama."""

    quantize: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m"] = "q8_0"
    """The number format of the weights."""


@dataclass(frozen=True)
class Hub(Section):
    """An upload to the Hugging Face Hub. The token comes from `hf auth login`, or from HF_TOKEN."""

    repo: str
    """The repository, as `OWNER/NAME`. It is created if it does not exist."""
    private: bool = True
    """Whether the repository is private. If an existing one has the other visibility, the upload fails."""
    asset: (
        Literal["lora_adapter", "serving_adapter", "trained_model", "merged_model", "gguf_model"] | None
    ) = None
    """What to upload. Defaults to the plain transformers model."""
    checkpoints: bool = False
    """Also uploads the checkpoints that `train.keep_checkpoints` kept."""
