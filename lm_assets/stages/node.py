"""One result that a recipe needs: what identifies it, and how to build it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_assets.progress import Log
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Work:
    """What a build is given."""

    folder: Path
    fingerprint: str
    result: Callable[["Node"], Result]
    log: Log
    spread: bool
    """Whether there is enough data waiting to be worth more processes."""
    inputs: list[Result]
    """The results of the node's `needs`."""


Build = Callable[[Work], dict[str, Any]]


@dataclass(eq=False)
class Node:
    recipe: str
    asset: str
    version: int
    """Raised when the stage would give another result for the same inputs."""
    settings: dict[str, Any]
    inputs: dict[str, Any]
    build: Build
    needs: list["Node"] = field(default_factory=list)
    partition: str = ""
    source_bytes: int = 0
    gpu: bool = False
    files: dict[str, str] = field(default_factory=dict)
    """The source files behind it, by name. These are recorded, and are not in the fingerprint."""
    after: Callable[[Result], None] = lambda result: None
    """Runs once the result is published."""
    gate: Callable[[Callable[["Node"], Result]], None] = lambda result: None
    """Raises where the result must be neither built nor handed out."""
    portable: Callable[[], Build] | None = None
    """Gives a build that another machine can run."""
    hidden: bool = False
    """It is stored, but is no asset of the graph."""

    @cached_property
    def fingerprint(self) -> str:
        return hash_value([self.asset, self.version, self.settings, self.inputs])

    @property
    def label(self) -> str:
        name = self.asset if self.recipe == "default" else f"{self.recipe}/{self.asset}"
        return f"{name}[{self.partition}]" if self.partition else name

    @property
    def identity(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("asset", "fingerprint", "version", "settings", "inputs")}

    def record(self) -> dict[str, Any]:
        return self.identity | {"partition": self.partition, "files": self.files}


def build_into(store: Store, identity: dict[str, Any], build: Build, work: Work) -> Result:
    """The caller holds the fingerprint's lock."""
    started = time.monotonic()
    with store.draft(identity["fingerprint"]) as folder:
        metrics = build(replace(work, folder=folder)) | {"seconds": time.monotonic() - started}
        return store.share(store.publish(folder, identity | {"metrics": metrics}))


def with_upstream(nodes: Iterable[Node]) -> list[Node]:
    """Each node once, after all that it needs."""
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered:
            for need in node.needs:
                visit(need)
            ordered[node] = None

    for node in nodes:
        visit(node)
    return list(ordered)


def settings_of(prefix: str, section: Any, keys: Iterable[str]) -> dict[str, Any]:
    """A section's values by dotted key. Defaults are left out, so a new key changes no fingerprint."""
    values, defaults = asdict(section), type(section).__dataclass_fields__
    return {
        f"{prefix}.{key}": _plain(values[key])
        for key in keys
        if getattr(section, key) != defaults[key].default
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value % 1 == 0 else value
