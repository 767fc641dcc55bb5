"""The model to start from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Model(Section):
    """The model to start from."""

    name: str | None = None
    """A Hugging Face Hub id or a folder."""
    revision: str | None = None
    """A Hub branch, tag or commit. It is pinned to a commit when it is first built."""
    recipe: str | None = None
    """Start from this recipe's result, in place of `name`."""
    tokenizer: str | None = None
    """A Hub id or folder to take the tokenizer from, if not `name`."""
    init: Literal["pretrained", "random"] = "pretrained"
    """With `random`, only the config and tokenizer of `name` are used."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides for a random model's config. A `model_type` starts from that architecture's defaults."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the vocabulary. Their embeddings are trained."""
    quantize: Literal["none", "4bit"] = "none"
    """`4bit` holds the frozen weights as NF4 (QLoRA). Needs bitsandbytes."""
    quantize_experts: bool = True
    """With `4bit`, whether the experts of a mixture are held as NF4 too, or only the linear layers."""
    router_loss: float | Literal["auto"] = "auto"
    """For a mixture of experts: the weight of the load-balancing loss. `auto` takes the model's own."""
    trust_remote_code: bool = False
    """Runs the Python files that come with the model. Read them first, and set `revision`."""
