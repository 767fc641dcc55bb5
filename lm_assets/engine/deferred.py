"""A node whose fingerprint is known only after its dependencies are built."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from lm_assets.engine.node import Build, Node, Pending, ResultOf
from lm_assets.progress import Log
from lm_assets.store.result import Result

Resolve = Callable[[ResultOf, Log], Node]
"""Returns the node that a deferred one turns out to be. It may choose which results to ask for by earlier
ones. In a build, asking for a result builds it. Elsewhere, one that is not stored raises `Pending`."""


@dataclass(eq=False, kw_only=True)
class DeferredNode(Node):
    """Until it is resolved, it has the settings and inputs that are known beforehand."""

    resolver: Resolve
    build: Build = field(init=False)
    _target: Node | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build = lambda work: cast(Build, self.resolve().build)(work)

    def resolve(self, result_of: ResultOf | None = None, log: Log = lambda line: None) -> Node:
        """Without `result_of` it uses only stored results, and may raise `Pending`."""
        self._target = self._target or self.resolver(result_of or _stored_result, log)
        return self._target

    @property
    def identity(self) -> dict[str, Any]:  # type: ignore[override]
        return self.resolve().identity


def resolved_if_known(node: Node) -> Node:
    with suppress(Pending):
        return node.resolve() if isinstance(node, DeferredNode) else node
    return node


def _stored_result(node: Node) -> Result:
    if not (result := node.stored()):
        raise Pending(node.label)
    return result
