"""The example table, with which a machine trains from shards in object storage without downloading them.

It is no asset of the graph. It lies under its training set's fingerprint, so `gc` keeps it just as long.
"""

from pathlib import Path
from typing import Any

from lm_assets.data.dataset.example_cache import ExampleCache
from lm_assets.data.dataset.example_table import VERSION, table_file
from lm_assets.data.dataset.remote_examples import CACHE, RemoteShards, StoredFile
from lm_assets.data.dataset.table_writer import write_table
from lm_assets.data.tokenizing.shards import TOKENS
from lm_assets.engine.node import Kind
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.loader import load_settings
from lm_assets.store.result import Result
from lm_assets.store.shared import SharedStore, manifest_key, object_key
from lm_assets.store.store import Store

_SPLITS = ("train", "validation")


class ExampleTable(Kind[dict[str, Any]]):
    name = "example_table"
    version = VERSION


def example_table(
    store: SharedStore, index: Result, shards: list[Result], attention: str, log: Log
) -> Result:
    """Finds or builds it. `shards` are in the index's order."""
    # A shard that was built again may hold the same tokens at other places.
    files = [[shard.fingerprint, shard.manifest["files"][TOKENS]["sha256"]] for shard in shards]
    name, version = ExampleTable.name, ExampleTable.version
    identity = {"asset": name, "fingerprint": index.fingerprint, "version": version, "settings": {}}
    identity["inputs"] = {"shard_files": files}

    def build(folder: Path) -> dict[str, Any]:
        paths, length = [shard.path for shard in shards], index.metrics["max_length"]
        return {
            split: write_table(index.path, paths, split, length, attention, folder, log) for split in _SPLITS
        }

    with store.lock(index.fingerprint):
        if stored := store.find(name, index.fingerprint):
            if stored.manifest["version"] > version:
                raise UserError(f"{store.url}: {name} was written by a newer lm_assets; upgrade to read it.")
            if identity.items() <= stored.manifest.items():
                return store.share(stored)
            store.remote.remove(manifest_key(stored.manifest))
        return store.build(identity, build)


def remote_shards(store: Store, table: Result, shards: list[Result]) -> RemoteShards:
    assert store.url
    tables = {split: (_stored(table, table_file(split)), table.metrics[split]) for split in _SPLITS}
    cache = ExampleCache(store.root / CACHE, round(load_settings(store.project).shard_cache_gb * 1e9))
    return RemoteShards(store.url, tables, [_stored(shard, TOKENS) for shard in shards], cache)


def _stored(result: Result, name: str) -> StoredFile:
    return StoredFile(object_key(result.manifest, name), manifest_key(result.manifest))
