"""Runs a job's workers on Ray nodes that share no folder. Each is an actor around an ordinary worker."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_assets.backends.ray.cluster import connect, node_store, scratch_folder, shared_result
from lm_assets.backends.supervision import Worker, WorkerLost
from lm_assets.backends.worker_process import WorkerProcess, group_settings
from lm_assets.errors import UserError
from lm_assets.models.families.file_patterns import small_files
from lm_assets.progress import Log
from lm_assets.recipe.settings import FILE, Ray
from lm_assets.store.store import Store
from lm_assets.worker.job import Job
from lm_assets.worker.messages import Crashed, Exited, Finished, Message, Refused

_CHUNK_BYTES = 1 << 25

InlineFiles = dict[Path, dict[str, bytes]]
"""What a job reads from outside the store, which is sent with it: each folder's files, by name."""


@dataclass(frozen=True)
class _OutputChunk:
    name: str
    offset: int
    content: bytes


class _Actor:
    def place(self) -> tuple[str, str, int]:
        """The actor's node, its address and a free port."""
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return ray.get_runtime_context().get_node_id()[:8], address, probe.getsockname()[1]

    def run(
        self, url: str, job: Job[Any], inline: InlineFiles, settings: dict[str, str]
    ) -> Iterator[Message | _OutputChunk]:
        """Yields the worker's messages. Its files go before its metrics, which end the job."""
        store = node_store(url)
        with scratch_folder(store) as scratch:

            def on_this_node(path: Path) -> Path:
                if path not in inline:
                    return shared_result(store, *path.parts[-2:]).path
                place = Path(tempfile.mkdtemp(dir=scratch), path.name)
                for name, content in inline[path].items():
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    (place / name).write_bytes(content)
                return place

            try:
                job = job.moved(
                    Path(tempfile.mkdtemp(dir=scratch)),
                    on_this_node,
                    lambda run: store.run_folder(run.name),
                    store.root,
                )
            except (UserError, OSError) as error:
                yield Refused.of(error)
                return
            store.save_file_hashes()
            self.worker = WorkerProcess(job, settings, self.place()[1])
            for message in self.worker.messages():
                if isinstance(message, Finished):
                    yield from _chunks(job.output)
                yield message

    def ask_to_stop(self) -> None:
        if not hasattr(self, "worker"):
            os._exit(1)
        self.worker.ask_to_stop()


def _chunks(folder: Path) -> Iterator[_OutputChunk]:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            for offset in range(0, max(path.stat().st_size, 1), _CHUNK_BYTES):
                yield _OutputChunk(str(path.relative_to(folder)), offset, file.read(_CHUNK_BYTES))


class _RemoteWorker:
    def __init__(self, ray: Any, actor: Any, stream: Any, output: Path) -> None:
        self.ray, self.actor, self.stream, self.output = ray, actor, stream, output

    def messages(self) -> Iterator[Message]:
        try:
            for message in map(self.ray.get, self.stream):
                if not isinstance(message, _OutputChunk):
                    yield message
                    continue
                (path := self.output / message.name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab" if message.offset else "wb") as file:
                    file.write(message.content)
        except self.ray.exceptions.RayTaskError as error:
            yield Crashed(f"{error}\n")
        except self.ray.exceptions.RayError:
            yield Exited(1)
        except OSError as error:
            yield Refused(f"The result could not be stored ({error}). Nothing built before is lost.")

    def ask_to_stop(self) -> None:
        self.actor.ask_to_stop.remote()


@contextmanager
def start_actors(cluster: Ray, store: Store, job: Job[Any], size: int, log: Log) -> Iterator[list[Worker]]:
    ray, gpus, inline = connect(cluster), int(cluster.device == "gpu"), _inline_files(store, job)
    with ExitStack() as started:
        group = ray.util.placement_group([{"CPU": cluster.cpus, "GPU": gpus}] * size)
        started.callback(ray.util.remove_placement_group, group)
        while not group.wait(30):
            log(
                f"Waiting for Ray to find {size} x ({cluster.cpus} cores, {gpus} GPUs). "
                f"`ray.device` and `ray.cpus` in {FILE} set that."
            )
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        kind = ray.remote(num_cpus=cluster.cpus, num_gpus=gpus, max_concurrency=2)(_Actor)
        actors = [kind.options(scheduling_strategy=strategy(group, at)).remote() for at in range(size)]
        try:
            places = ray.get([actor.place.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            raise WorkerLost(f"{error}\nA worker could not start; install lm_assets on every node.") from None
        log(f"Running on the Ray nodes {', '.join(node for node, *_ in places)}.")
        workers: list[Worker] = []
        for process_rank, actor in enumerate(actors):
            # Ray shows each actor only one GPU, so every local rank is 0.
            settings = group_settings(process_rank, size, 0, 1, "tcp://{}:{}".format(*places[0][1:]))
            settings |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
            stream = actor.run.remote(store.url, job, inline, settings)
            workers.append(_RemoteWorker(ray, actor, stream, job.output))
        yield workers


def _inline_files(store: Store, job: Job[Any]) -> InlineFiles:
    inline: InlineFiles = {}

    def read(path: Path) -> Path:
        if not path.is_relative_to(store.root / "results"):
            files = {"": path} if path.is_file() else small_files(path)
            inline[path] = {name: file.read_bytes() for name, file in files.items()}
        return path

    job.moved(job.output, read, Path)
    return inline
