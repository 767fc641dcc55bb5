"""The few facts that neither a config nor a probe tells. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    refusal: str | None = None
    """Why it cannot be trained as a text model."""
    needs: str | None = None
    """A package without which transformers cannot build it."""
    unadaptable: tuple[str, ...] = ()
    """Layers that peft cannot adapt, by dotted suffix."""
    unpackable: str | None = None
    """What goes wrong in a packed batch that is longer than the probe's."""


# Their GPU kernels read this weight directly.
_MAMBA = Family(unadaptable=("out_proj",))
_LLAMA_4 = Family(unpackable="it scales attention by a token's place in the batch")
_DRAFTER = Family(refusal="it drafts tokens from another model's states")
_FAMILIES = {
    "prophetnet": Family(refusal="a token's logits depend on the length of its example"),
    "reformer": Family(refusal="its reversible layers have a custom backward pass"),
    "emu3": Family(refusal="its causal class does not load its checkpoint"),
    "gemma3n": Family(needs="timm"),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _DRAFTER),
    **dict.fromkeys(("cpmant", "xlnet"), Family(refusal="its tokens attend to those after them")),
    **dict.fromkeys(("musicgen", "musicgen_melody"), Family(refusal="it writes sound, and not text")),
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), _MAMBA),
    **dict.fromkeys(("llama4", "llama4_text"), _LLAMA_4),
}


def family(model_type: str | None) -> Family:
    return _FAMILIES.get(model_type or "", Family())
