"""A node that can be described only once some others are built."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from lm_assets.engine.node import Node


class LateNode(Node):
    """It has the needs of `outline`, and the identity and build of what `resolve` gives.

    `resolve` raises `Pending` until those needs are stored. What its node is made from must be built by then,
    or by the outline's `steer`.
    """

    def __init__(self, outline: Node, resolve: Callable[[], Node]) -> None:
        vars(self).update(vars(outline))
        self._resolve = resolve
        self.build = lambda work: self.resolved.build(work)  # type: ignore[operator]

    @cached_property
    def resolved(self) -> Node:
        return self._resolve()

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self.resolved.identity
