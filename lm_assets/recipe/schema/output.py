"""What every answer must be."""

from dataclasses import dataclass

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Output(Section):
    """What every answer must be. Training rows are checked against it, and the model is held to it."""

    labels: bool | tuple[str, ...] = False
    """The list of labels, or `true` for the answers in the training data."""
    schema: str | None = None
    """A JSON Schema file."""
    tool_calls: bool = False
    """Each call must name one of its row's tools, and fit that tool's parameters."""

    @property
    def metric(self) -> str:
        """The metric that suits this kind of answer."""
        return "labels" if self.labels else "json" if self.schema else "tool_calls"
