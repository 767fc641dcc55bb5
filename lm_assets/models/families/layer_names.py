"""How a recipe names layers. Nothing here imports torch."""

from collections.abc import Iterable

TOWERS = ("vision_model", "vision_tower", "visual")
PROJECTORS = ("connector", "multi_modal_projector", "embed_vision")
"""Those that lie beside their tower. Qwen's lie within it."""


def is_within(name: str, suffixes: Iterable[str]) -> bool:
    """Whether a dotted suffix names this layer, or a module that holds it."""
    return any(f".{suffix}." in f".{name}." for suffix in suffixes)
