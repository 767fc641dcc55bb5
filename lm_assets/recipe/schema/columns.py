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
    """Context that follows the prompt. A list or an object is written as JSON."""
    completion: str | None = None
    """The answer to train on."""
    chosen: str | None = None
    """The better answer of a pair."""
    rejected: str | None = None
    """The worse answer of a pair. Supervised training leaves it unused."""
    system: str | None = None
    """A system message."""
    history: str | None = None
    """Earlier [prompt, answer] pairs."""
    messages: str | None = None
    """A conversation, in OpenAI's or ShareGPT's form."""
    tools: str | None = None
    """The tools that a conversation may call."""
    reasoning: str | None = None
    """The reasoning that leads to the answer."""
    label: str | None = None
    """A thumbs-up or thumbs-down. Rows whose label is false are left out, except by `kto`."""
    image: str | None = None
    """An image, or a list of them: a file's name, a URL or bytes."""
    ignore: tuple[str, ...] = ()
    """Fields that are not what their names suggest, or that are to be dropped."""

    @property
    def roles(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if name and role != "ignore"}

    @property
    def gives_shape(self) -> bool:
        """If not, the fields that it leaves unnamed are recognised as usual."""
        return bool(self.text or self.prompt or self.completion or self.messages)
