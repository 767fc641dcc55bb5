"""A model that a recipe names as a teacher or a judge."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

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
        return without_secrets(self.url).rstrip("/")


def recipe_of(model: NamedModel | None) -> str | None:
    return model.get("recipe") if isinstance(model, dict) else None


def server_of(model: NamedModel | None) -> Server | None:
    return Server(**model) if isinstance(model, dict) and "url" in model else None


def model_label(model: NamedModel) -> str:
    """For logs, manifests and cards."""
    if server := server_of(model):
        return f"{server.name} at {server.address}"
    return f"the recipe {recipe}" if (recipe := recipe_of(model)) else str(model)


def without_secrets(url: str) -> str:
    """Without its user, password and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
