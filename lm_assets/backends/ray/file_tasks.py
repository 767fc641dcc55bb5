"""Builds one file's records or shard as a Ray task, which publishes straight to the shared store."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from lm_assets.backends.backend import FileBuild, FileTask, FileWork
from lm_assets.backends.ray.cluster import connect, node_store, scratch_folder, shared_result
from lm_assets.errors import UserError, first_line
from lm_assets.progress import Log
from lm_assets.recipe.settings import Ray
from lm_assets.store.result import Result
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store


def build_on_ray(cluster: Ray, store: Store, task: FileTask, log: Log) -> Result:
    ray, needs = connect(cluster), [(need.manifest["asset"], need.fingerprint) for need in task.inputs]
    try:
        for line in ray.remote(_build).remote(store.url, task.identity, task.build, needs):
            log(ray.get(line))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), UserError | OSError):
            raise cause from None
        raise UserError(f"{task.label} failed on Ray ({first_line(cause or error)}); run again.") from None
    if result := store.find(task.identity["asset"], task.identity["fingerprint"]):
        return result
    raise UserError(f"{task.label} is not in {store.url}; check that Ray's nodes reach the same storage.")


def _build(
    url: str, identity: dict[str, Any], build: FileBuild, needs: list[tuple[str, str]]
) -> Iterator[str]:
    """Yields its log. Ray runs it again if its node is lost."""
    lines: SimpleQueue[str | None] = SimpleQueue()

    def run() -> None:
        # Nothing stays on the node, or tokenizing would fill its disk with records and shards.
        with scratch_folder(node_store(url)) as scratch:
            store = SharedStore(Path(scratch), url)
            inputs = [shared_result(store, *need) for need in needs]
            store.build(identity, lambda folder: build(FileWork(folder, inputs, lines.put, False)))

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        running.add_done_callback(lambda _: lines.put(None))
        while (line := lines.get()) is not None:  # Ray sends values in, which `yield from` would pass on.
            yield line
        running.result()
