"""A node whose identity is given, as by a manifest or a run's record, and not worked out from a recipe."""

from typing import Any

from lm_assets.engine.node import Build, Kind, Node, Nodes, Work
from lm_assets.errors import UserError


def named_kind(name: str) -> Kind[Any]:
    """A kind with no behaviour, for a node that stands for a result which is built elsewhere."""
    kind = Kind[Any]()
    kind.name = name
    return kind


def pinned_node(
    kind: Kind[Any],
    graph: Nodes,
    identity: dict[str, Any],
    inputs: dict[str, Any],
    build: Build,
    **others: Any,
) -> Node:
    node = Node(kind, graph, identity.get("settings", {}), inputs, build, **others)
    node.identity = identity
    return node


def stored_node(graph: Nodes, asset: str, fingerprint: str, inputs: dict[str, Any], **others: Any) -> Node:
    """A hidden node for a result that must be found in the store, since nothing says how to build it."""

    def refuse(work: Work) -> dict[str, Any]:
        raise UserError(
            f"The {asset} {fingerprint[:12]} is missing or damaged, and only its recipe and data can build "
            "it again. Put those back as they were, and run `lm-assets build`."
        )

    identity = {"asset": asset, "fingerprint": fingerprint}
    return pinned_node(named_kind(asset), graph, identity, inputs, refuse, hidden=True, **others)
