"""What a source's fields hold."""

from dataclasses import dataclass

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Columns(Section):
    """Which fields hold what. Name a nested field with dots, as in `answers.0.text`."""

    text: str | None = None
    """A document to train on in full."""
    prompt: str | None = None
    """What the user says."""
    input: str | None = None
    """Context that follows the prompt."""
    completion: str | None = None
    """The answer to train on."""
    system: str | None = None
    """A system message."""
    history: str | None = None
    """Earlier [prompt, answer] pairs."""
    messages: str | None = None
    """A conversation, in OpenAI's or ShareGPT's form."""
    tools: str | None = None
    """The tools that a conversation may call."""
