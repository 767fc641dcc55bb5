"""The connection to a Ray cluster, and each node's local cache of the store."""

import logging
import os
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError, first_line
from lm_assets.recipe.settings import FILE, Ray
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Damaged, Result
from lm_assets.store.shared import SharedStore

_CONNECTING = threading.Lock()


def connect(cluster: Ray) -> Any:
    if "://" in cluster.address:
        raise UserError(
            f"{FILE}: ray.address: Ray Client (`ray://`) cannot stream a job's log and files. Make this "
            "machine a node, with `ray start --address HEAD:6379 --num-cpus 0 --num-gpus 0`, and set "
            "`address: HEAD:6379`: the head's own port, and not the client's 10001."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UserError(f"{FILE}: ray: needs Ray; run `pip install 'lm-assets[ray,s3]'`.") from None
    with _CONNECTING:
        if not ray.is_initialized():
            try:
                if cluster.address != "auto":  # Ray would try for minutes.
                    host, _, port = cluster.address.rpartition(":")
                    socket.create_connection((host, int(port)), 10).close()
                ray.init(cluster.address, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"{FILE}: ray.address: no cluster answers at {cluster.address} ({first_line(error)}); "
                    "start one, or mend the address."
                ) from None
    return ray


def node_store(url: str) -> SharedStore:
    cache = Path(os.environ.get("LM_ASSETS_CACHE") or Path.home() / ".cache" / "lm_assets")
    return SharedStore(cache / hash_value(url), url)


def scratch_folder(store: SharedStore) -> tempfile.TemporaryDirectory[str]:
    (store.root / "drafts").mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=store.root / "drafts")


def shared_result(store: SharedStore, asset: str, fingerprint: str) -> Result:
    if result := store.find(asset, fingerprint):
        return result
    raise Damaged(
        f"A Ray node finds no {asset} in {store.url}. Check that the nodes reach the same storage; "
        "the next build replaces what is missing."
    )
