"""Shows as unsynced whatever `plan` would build, when a server loads the definitions.

Dagster calls an asset unsynced if it has a code version, and its latest materialization records another.
So an asset has one only while it is outdated. The store keeps it, so that a run from any process records it.
"""

import threading
import uuid
from contextlib import suppress
from pathlib import Path

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.reports.plan import Decision, decisions
from lm_assets.store.records import last_builds
from lm_assets.store.store import Store

CODE_VERSION = "dagster/code_version"
# Dagster gives up on a load after three minutes, and large new files can take longer to hash.
_SECONDS = 60


def outdated_versions(project: Path, recipes: list[str]) -> dict[str, dict[str, str]]:
    """The code version of each recipe's outdated assets."""
    versions: dict[str, dict[str, str]] = {}

    def look() -> None:
        with suppress(UserError):  # A shared store is out of reach.
            store = open_project(project)
            for graph in (open_graph(store, name) for name in recipes if last_builds(store, name)):
                versions[graph.name] = {asset: _new_version(graph, asset) for asset in _outdated(graph)}
            store.save_file_hashes()

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return dict(versions)


def code_version(graph: Graph, asset: str) -> str:
    """What a materialization must record to show as fresh."""
    return (_local(graph).note(_key(graph, asset)) or {}).get("version", "current")


def record_version(graph: Graph, asset: str) -> str:
    """The code version for a materialization that is about to be reported. It then counts as recorded."""
    if (note := _local(graph).note(_key(graph, asset))) and not note["recorded"]:
        _local(graph).set_note(_key(graph, asset), {"version": note["version"], "recorded": True})
    return code_version(graph, asset)


def _outdated(graph: Graph) -> set[str]:
    built = last_builds(graph.store, graph.name)
    planned: dict[Node, Decision] = {}
    for asset in reversed(graph.layout):  # One plan covers all that is upstream.
        if asset in built and not graph.kinds[asset].partitioned:
            with suppress(UserError):  # Its run says what is wrong.
                if graph.node(asset) not in planned:
                    planned |= {decision.node: decision for decision in decisions(graph, asset)}
    # A result that the store has, but that is not yet the output, is outdated too.
    changed = (node for node in planned if node.recipe == graph.name and not planned[node].unchanged)
    return {node.asset for node in changed if node.partition in built.get(node.asset, {})}


def _new_version(graph: Graph, asset: str) -> str:
    """A code version that no materialization has recorded. Until one does, every server gets the same."""
    store, key = _local(graph), _key(graph, asset)
    if not (note := store.note(key)) or note["recorded"]:
        store.set_note(key, note := {"version": f"outdated-{uuid.uuid4().hex[:8]}", "recorded": False})
    return note["version"]


def _local(graph: Graph) -> Store:
    return Store(graph.store.project)


def _key(graph: Graph, asset: str) -> str:
    return f"code_versions/{graph.name}/{asset}"
