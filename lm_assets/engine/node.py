"""A node is one result that a recipe needs: what identifies it, and how to build it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from lm_assets.backends.backend import FileBuild
from lm_assets.data.readers.source_file import SourceFile, partition_name
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.progress import Log
from lm_assets.store.hashing import hash_value
from lm_assets.store.outputs import asset_label
from lm_assets.store.result import Result
from lm_assets.store.store import Store

Metrics = TypeVar("Metrics", bound=Mapping[str, Any])
ResultOf = Callable[["Node"], Result]


class Pending(Exception):
    """A fingerprint was asked for that depends on a result which is not built yet."""


@dataclass(frozen=True)
class Work:
    """The argument of a node's `build`."""

    folder: Path
    fingerprint: str
    result: ResultOf
    log: Log


Build = Callable[[Work], Mapping[str, Any]]
"""Fills the folder, and returns the metrics."""


@dataclass(frozen=True)
class FileStage:
    """How one source file's result is built."""

    prepare: Callable[[], FileBuild]
    source_bytes: int
    portable: bool
    """Whether another machine can reach what it reads."""


@dataclass(frozen=True)
class Content:
    """An input that counts by the digest of its result, not by how that was made, for early cutoff."""

    node: "Node"


class Nodes(Protocol):
    """A recipe's graph, as a kind of result sees it."""

    resolved: ResolvedRecipe

    def node(self, asset: str) -> "Node":
        """A name of the form `RECIPE/ASSET` is of another recipe."""

    def file_node(self, asset: str, file: SourceFile, hidden: bool = False) -> "Node": ...


class Kind(Generic[Metrics]):
    """One kind of stored result. The builder calls its methods for each of its nodes."""

    name: str
    version = 1
    """Raised when it would give another result for the same inputs."""
    gpu = False
    has_digest = False
    """Its metrics have a `digest` of what it holds, so that other nodes can depend on its `Content`."""
    counted: tuple[str, ...] = ()
    """The metrics that the log gives once it is built."""
    private: tuple[str, ...] = ()
    """The metrics that quote the user's rows, and so stay out of its folder."""

    def hidden_node(
        self, graph: Nodes, build: Build, inputs: dict[str, Any], settings: dict[str, Any], **others: Any
    ) -> "Node":
        return Node(self, graph, settings, inputs, build, hidden=True, **others)

    def counts(self, metrics: Metrics) -> list[str]:
        return [f"{metrics[key]:,} {key.replace('_', ' ')}" for key in self.counted if metrics.get(key)]

    def amendment(self, node: "Node", fingerprint: str) -> dict[str, Any]:
        """Extra inputs that give it a new fingerprint, if the result under `fingerprint` is not enough."""
        return {}

    def notices(self, node: "Node") -> list[str]:
        """What the log says whenever the node is needed, built or not."""
        return []

    def check(self, node: "Node", result_of: ResultOf) -> None:
        """Raises where the result must be neither built nor handed out."""

    def check_resources(self, node: "Node") -> None:
        """Raises if the result could not be built here. It runs after the data, and before any download."""

    def published(self, node: "Node", result_of: ResultOf) -> None:
        """Runs once the result is stored, while the build still holds its lease."""

    def used(self, node: "Node", result_of: ResultOf, log: Log) -> None:
        """Runs whenever a build has the result, whether it built it or found it in the store."""


@dataclass(eq=False)
class Node:
    kind: Kind[Any]
    graph: Nodes
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """Hashes, nodes and their `Content`, alone or in lists and dictionaries."""
    build: Build | FileStage
    partition: str = ""
    gpu: bool | None = None
    """Whether building it runs a model. The default is its kind's."""
    hidden: bool = False
    """It is stored, but has no link in `outputs/` and no asset in Dagster."""
    subject: Any = None
    """Data for its kind's methods, such as the entry of `evaluation` that it is for."""
    waits_for: list["Node"] = field(default_factory=list)
    """What it needs besides its inputs. These are in no fingerprint, and are built first."""
    files: dict[str, str] = field(default_factory=dict)
    """The source files behind it, by name. These are recorded, and are not in the fingerprint."""
    names: dict[str, str] = field(default_factory=dict)
    """What the recipe calls some of its inputs. These too are only recorded."""
    requests: Callable[[], int | None] | None = None
    """Set where building it asks a teacher or a judge. Counts the requests, unless that cannot be told."""

    def __post_init__(self) -> None:
        self.gpu = self.kind.gpu if self.gpu is None else self.gpu

    @property
    def store(self) -> Store:
        return self.graph.resolved.store

    @property
    def recipe(self) -> str:
        return self.graph.resolved.name

    @property
    def asset(self) -> str:
        return self.kind.name

    @property
    def label(self) -> str:
        name = asset_label(self.recipe, self.asset)
        return f"{name}[{partition_name(self.partition)}]" if self.partition else name

    @cached_property
    def needs(self) -> list["Node"]:
        needs = list(self.waits_for)
        replace_nodes(self.inputs, lambda node, _: needs.append(node))
        return list(dict.fromkeys(needs))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The fields of its manifest that are known before it is built. Raises `Pending`."""
        contents: dict[str, str] = {}

        def key(node: Node, by_content: bool) -> str:
            return contents.setdefault(node.fingerprint, node.content) if by_content else node.fingerprint

        keyed = replace_nodes(self.inputs, key)
        fingerprint = hash_value([self.asset, self.kind.version, self.settings, keyed])
        amendment = self.kind.amendment(self, fingerprint)
        return {
            "asset": self.asset,
            "fingerprint": hash_value([fingerprint, amendment]) if amendment else fingerprint,
            "version": self.kind.version,
            "settings": self.settings,
            "inputs": replace_nodes(self.inputs, lambda node, _: node.fingerprint) | amendment,
        } | ({"contents": contents} if contents else {})

    @property
    def fingerprint(self) -> str:
        """Raises `Pending`."""
        return self.identity["fingerprint"]

    @cached_property
    def content(self) -> str:
        """The digest of what its result holds. Raises `Pending` until that has been built once."""
        if digest := self.store.digest(self.asset, self.fingerprint):
            return digest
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
