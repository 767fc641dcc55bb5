"""A model that a recipe names as a teacher or a judge."""

from dataclasses import dataclass, field
from typing import Any

from lm_assets.recipe.urls import without_secrets

NamedModel = str | dict[str, Any]
"""A Hub id, a folder, `{recipe: NAME}`, or the keys of a `Server`."""


@dataclass(frozen=True)
class Server:
    """A model behind OpenAI's chat completions."""

    url: str = field(repr=False)
    name: str
    key_variable: str | None = None
    """The environment variable that holds the API key."""
    concurrency: int = 8
    retries: int = 5
    timeout: float = 300
    extra_body: dict[str, Any] = field(default_factory=dict)
    """Further fields of each request."""

    @property
    def address(self) -> str:
        """Its URL without secrets, and in one spelling. It identifies the server, and may be shown."""
        place, _, query = without_secrets(self.url).partition("?")
        parameters = sorted(query.split("&"), key=lambda parameter: parameter.partition("=")[0])
        return f"{place.rstrip('/')}?{'&'.join(parameters)}".removesuffix("?")


def recipe_of(model: NamedModel | None) -> str | None:
    return model.get("recipe") if isinstance(model, dict) else None


def server_of(model: NamedModel | None) -> Server | None:
    return Server(**model) if isinstance(model, dict) and "url" in model else None


def model_label(model: NamedModel) -> str:
    """For logs, manifests and cards."""
    if server := server_of(model):
        return f"{server.name} at {server.address}"
    return f"the recipe {recipe}" if (recipe := recipe_of(model)) else str(model)
