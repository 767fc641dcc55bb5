"""What `build` and `resume` share."""

import signal
from json import dumps

from lm_assets.engine.builder import Builder
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node
from lm_assets.progress import printable
from lm_assets.store.outputs import current_output, output_path
from lm_assets.store.store import Store


def build_here(node: Node) -> None:
    """Without a Dagster run, since a node from a run's record is no asset of any recipe."""

    def log(line: str) -> None:
        print(printable(line), flush=True)

    builder, before = Builder(node.store, log), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        builder.ensure([node])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert isinstance(node.kind, AssetKind)
    if summary := node.kind.summary(node.graph, builder.results[node], node in builder.built):
        log(summary)


def print_output(store: Store, recipe: str, asset: str) -> None:
    entry = {"recipe": recipe, "asset": asset, "path": str(output_path(store, recipe, asset))}
    print(dumps(entry | {"fingerprint": current_output(store, recipe, asset).fingerprint}))
