"""What `build` and `resume` share."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from json import dumps

from dotenv import dotenv_values

from lm_assets.assets.kinds import kind_of
from lm_assets.cli.terminal import say
from lm_assets.engine.builder import Builder
from lm_assets.engine.node import Node
from lm_assets.store.outputs import current_output, output_path
from lm_assets.store.store import Store


@contextmanager
def project_variables() -> Iterator[None]:
    """Applies the working directory's `.env` as Dagster's commands do, without importing Dagster."""
    variables = {name: value for name, value in dotenv_values(".env").items() if value is not None}
    replaced = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(replaced)


def build_here(node: Node) -> None:
    """Builds without a Dagster run, since a node from a run's record is no asset of any recipe."""
    builder, before = Builder(node.store, say), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = builder.result(node)
    finally:
        signal.signal(signal.SIGTERM, before)
    if summary := kind_of(node.asset).summary(node.graph, result, node in builder.built):
        say(summary)


def print_output(store: Store, recipe: str, asset: str) -> None:
    entry = {"recipe": recipe, "asset": asset, "path": str(output_path(store, recipe, asset))}
    print(dumps(entry | {"fingerprint": current_output(store, recipe, asset).fingerprint}))
