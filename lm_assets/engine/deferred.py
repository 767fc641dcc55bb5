"""A node whose fingerprint is known only after its dependencies are built."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lm_assets.engine.node import Kind, Node, Nodes, Pending, ResultOf, Work
from lm_assets.progress import Log
from lm_assets.store.result import Result

Resolve = Callable[[ResultOf, Log], Node]
"""Returns the node that a deferred one turns out to be. It may choose which results to ask for by earlier
ones. In a build, asking for a result builds it. Elsewhere, one that is not stored raises `Pending`."""


class DeferredNode(Node):
    """Until it is resolved, it has the settings and inputs that are known beforehand."""

    def __init__(
        self,
        kind: Kind[Any],
        graph: Nodes,
        settings: dict[str, Any],
        inputs: dict[str, Any],
        resolve: Resolve,
        **others: Any,
    ) -> None:
        others.setdefault("gpu", kind.gpu)
        super().__init__(kind, graph, settings, inputs, self._build, **others)
        self._resolve = resolve
        self._target: Node | None = None

    def resolve(self, result_of: ResultOf | None = None, log: Log = lambda line: None) -> Node:
        """By default from what is stored, and then it may raise `Pending`."""
        self._target = self._target or self._resolve(result_of or _stored_result, log)
        return self._target

    @property
    def identity(self) -> dict[str, Any]:  # type: ignore[override]
        return self.resolve().identity

    def _build(self, work: Work) -> Any:
        return self.resolve().build(work)  # type: ignore[operator]


def resolved_if_known(node: Node) -> Node:
    with suppress(Pending):
        return node.resolve() if isinstance(node, DeferredNode) else node
    return node


def _stored_result(node: Node) -> Result:
    if not (result := node.stored()):
        raise Pending(node.label)
    return result
