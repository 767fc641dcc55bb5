"""One result that a recipe needs: what identifies it, and how to build it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_assets.backends.backend import FileBuild
from lm_assets.engine.contents import Contents, content_id
from lm_assets.progress import Log
from lm_assets.store.hashing import hash_value
from lm_assets.store.outputs import asset_label
from lm_assets.store.result import Result
from lm_assets.store.store import Store


class Pending(Exception):
    """A fingerprint was asked for that depends on what an unbuilt input will hold."""


@dataclass(frozen=True)
class Work:
    """What a build is given."""

    folder: Path
    fingerprint: str
    result: Callable[["Node"], Result]
    log: Log


Build = Callable[[Work], Mapping[str, Any]]
"""Fills the folder, and gives the metrics."""


@dataclass(frozen=True)
class FileStage:
    """How one source file's result is built."""

    prepare: Callable[[], FileBuild]
    source_bytes: int
    portable: bool
    """Whether another machine can reach what it reads."""


@dataclass(frozen=True)
class Content:
    """Among a node's inputs, this stands for what another's result holds, and not for how it was made."""

    node: "Node"


@dataclass(eq=False)
class Node:
    store: Store
    recipe: str
    asset: str
    version: int
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """Hashes, nodes and their `Content`, alone or in lists and dictionaries."""
    build: Build | FileStage
    partition: str = ""
    gpu: bool = False
    hidden: bool = False
    """It is stored, but is no asset of the graph."""
    waits_for: list["Node"] = field(default_factory=list)
    """What it needs besides its inputs. These are in no fingerprint, and are built first."""
    files: dict[str, str] = field(default_factory=dict)
    """The source files behind it, by name. These are recorded, and are not in the fingerprint."""
    names: dict[str, str] = field(default_factory=dict)
    """What the recipe calls some of its inputs. These too are only recorded."""
    requests: Callable[[], int | None] | None = None
    """Set where building it asks a teacher or a judge. Counts the requests, unless that cannot be told."""
    contents: Contents | None = None
    """Set where other nodes depend on its `Content`."""
    reissue: Callable[[Result], dict[str, Any]] | None = None
    """Given what is stored under its fingerprint, further inputs that call for an amended copy of that."""
    counts: Callable[[Any], list[str]] = lambda metrics: []
    """What the log says of it, once it is built."""
    notices: Callable[[], list[str]] = list
    """What the log says whenever it is needed, built or not."""
    after: Callable[[Result], None] = lambda result: None
    """Runs once the result is published."""
    prepare_readers: Callable[[Callable[["Node"], Result], Log], object] = lambda result, log: None
    """Runs whenever the result is needed, built or not. It stores what other machines need to read it."""
    gate: Callable[[Callable[["Node"], Result]], None] = lambda result: None
    """Raises where the result must be neither built nor handed out."""
    steer: Callable[[Callable[["Node"], Result], Log], object] = lambda ensure, log: None
    """Runs once its needs are met. It has further nodes built, which it may choose by earlier results."""

    @property
    def label(self) -> str:
        name = asset_label(self.recipe, self.asset)
        return f"{name}[{self.partition}]" if self.partition else name

    @cached_property
    def needs(self) -> list["Node"]:
        found = list(self.waits_for)
        replace_nodes(self.inputs, lambda node, _: found.append(node))
        return list(dict.fromkeys(found))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What its manifest starts with. Raises `Pending`."""
        contents: dict[str, str] = {}

        def key(node: Node, by_content: bool) -> str:
            return contents.setdefault(node.fingerprint, node.content) if by_content else node.fingerprint

        keyed = replace_nodes(self.inputs, key)
        fingerprint, more = hash_value([self.asset, self.version, self.settings, keyed]), {}
        if self.reissue and (stored := self.store.find(self.asset, fingerprint)):
            more = self.reissue(stored)
        return {
            "asset": self.asset,
            "fingerprint": hash_value([fingerprint, more]) if more else fingerprint,
            "version": self.version,
            "settings": self.settings,
            "inputs": replace_nodes(self.inputs, lambda node, _: node.fingerprint) | more,
        } | ({"contents": contents} if contents else {})

    @property
    def fingerprint(self) -> str:
        """Raises `Pending`."""
        return self.identity["fingerprint"]

    @cached_property
    def content(self) -> str:
        """Identifies what its result holds. Raises `Pending`."""
        assert self.contents
        if found := content_id(self.store, self.recipe, self.asset, self.fingerprint, self.contents):
            return found
        raise Pending(self.label)

    @property
    def pending(self) -> bool:
        try:
            return not self.identity
        except Pending:
            return True

    def stored(self) -> Result | None:
        return None if self.pending else self.store.find(self.asset, self.fingerprint)

    def record(self) -> dict[str, Any]:
        names = {"names": self.names} if self.names else {}
        return self.identity | {"partition": self.partition, "files": self.files} | names


def replace_nodes(value: Any, change: Callable[[Node, bool], Any]) -> Any:
    """`change` is given each node in a value, and whether it stands there for its content."""
    if isinstance(value, Node | Content):
        return change(value.node, True) if isinstance(value, Content) else change(value, False)
    if isinstance(value, dict):
        return {key: replace_nodes(item, change) for key, item in value.items()}
    return [replace_nodes(item, change) for item in value] if isinstance(value, list) else value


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
