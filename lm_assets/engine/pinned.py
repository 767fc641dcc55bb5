"""Nodes for results that are known by their fingerprint, and are not derived from a recipe."""

from collections.abc import Iterable
from typing import Any

from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Kind, Node, Nodes, Work
from lm_assets.engine.resolve.recorded import RecordedRecipe
from lm_assets.errors import UserError
from lm_assets.store.records import History
from lm_assets.store.store import Store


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


def recorded_graph(
    store: Store, name: str, record: dict[str, Any], kinds: Iterable[AssetKind[Any]]
) -> tuple[Graph, dict[str, Node]]:
    """A graph from a run's record, and the nodes that it is given. At first those are the model's inputs."""
    # Only a project folder that built the base has agreed to run its code.
    if not History(store).latest(record["identity"]["inputs"]["base_weights"]):
        for holder in (record["tokenizer_setup"], *(recipe["model"] for recipe in record["lineage"])):
            holder["trust_remote_code"] = False
    nodes: dict[str, Node] = {}
    graph = Graph(RecordedRecipe(store, name, record), kinds, given=nodes.get)
    for key, asset in record["input_assets"].items():
        nodes[key] = stored_node(graph, asset, record["identity"]["inputs"][key])
    index = nodes["training_set"]
    listed = (store.manifest(index.asset, index.fingerprint) or {}).get("inputs", {}).get("packed_shards", ())
    index.subject = record["sources"]
    index.inputs["packed_shards"] = [[stored_node(graph, "packed_shards", key), *use] for key, *use in listed]
    return graph, nodes
