"""Nodes for results that are known by their fingerprint, and are not derived from a recipe."""

from collections.abc import Iterable
from typing import Any

from lm_assets.engine.node import Kind, Node, Nodes, Work
from lm_assets.errors import UserError


def named_kind(name: str) -> Kind[Any]:
    """A kind with no behaviour, for a node that stands for a result which is built elsewhere."""
    kind = Kind[Any]()
    kind.name = name
    return kind


def stored_node(graph: Nodes, asset: str, fingerprint: str, waits_for: Iterable[Node] = ()) -> Node:
    """A hidden node for a result that must be found in the store, since nothing says how to build it."""

    def refuse(work: Work) -> dict[str, Any]:
        raise UserError(
            f"The {asset} {fingerprint[:12]} is missing or damaged, and only its recipe and data can build "
            "it again. Put those back as they were, and run `lm-assets build`."
        )

    node = Node(named_kind(asset), graph, {}, {}, refuse, hidden=True, waits_for=list(waits_for))
    node.identity = {"asset": asset, "fingerprint": fingerprint}
    return node
