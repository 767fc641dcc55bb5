"""Runs a job's ranks on Ray nodes that share no folder. Each is an actor around an ordinary worker."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.settings import FILE, Ray
from lm_assets.stages import launch
from lm_assets.stages.model_files import small_files
from lm_assets.stages.process import WorkerProcess
from lm_assets.stages.ray_cluster import connect, node_store, shared_result
from lm_assets.store.store import Store
from lm_assets.training.job import Job

_RESTARTS = 3
_PIECE_BYTES = 1 << 25


def run_on_ray(cluster: Ray, store: Store, job: Job, log: Log, processes: int) -> dict[str, Any]:
    team = partial(_team, cluster, store, log)
    for _ in range(_RESTARTS):
        try:
            return launch.run_job(job, log, processes, team)
        except launch.WorkerLost:
            log("A worker was lost. Starting again from the last checkpoint.")
    return launch.run_job(job, log, processes, team)


class _Rank:
    """The actor."""

    def place(self) -> tuple[str, str, int]:
        """Its node, its address and a free port."""
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return ray.get_runtime_context().get_node_id()[:8], address, probe.getsockname()[1]

    def run(
        self, url: str, job: Job, parcels: dict[str, dict[str, bytes]], settings: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        """Yields the worker's messages. Its files go before its metrics, which end the job."""
        store = node_store(url)
        (store.root / "drafts").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store.root / "drafts") as scratch:

            def here(path: str) -> str:
                if path not in parcels:
                    return str(shared_result(store, *Path(path).parts[-2:]).path)
                place = Path(tempfile.mkdtemp(dir=scratch), Path(path).name)
                for name, content in parcels[path].items():
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    (place / name).write_bytes(content)
                return str(place)

            output = Path(tempfile.mkdtemp(dir=scratch))
            try:
                folders = {
                    name: str(store.run_folder(Path(path).name)) if name == "run" else here(path)
                    for name, path in job.folders.items()
                }
                data = job.data and replace(
                    job.data, folder=here(job.data.folder), shards=list(map(here, job.data.shards))
                )
            except (UserError, OSError) as error:
                yield {"error": str(error)}
                return
            store.save_file_hashes()
            job = replace(job, output=str(output), folders=folders, data=data)
            self.worker = WorkerProcess(job, settings, self.place()[1])
            for message in self.worker.messages():
                if "metrics" in message:
                    yield from _pieces(output)
                yield message

    def ask_to_stop(self) -> None:
        if not hasattr(self, "worker"):
            os._exit(1)
        self.worker.ask_to_stop()


def _pieces(folder: Path) -> Iterator[dict[str, Any]]:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            for start in range(0, max(path.stat().st_size, 1), _PIECE_BYTES):
                yield {"file": str(path.relative_to(folder)), "at": start, "bytes": file.read(_PIECE_BYTES)}


class _RemoteWorker:
    def __init__(self, ray: Any, actor: Any, stream: Any, output: Path) -> None:
        self.ray, self.actor, self.stream, self.output = ray, actor, stream, output

    def messages(self) -> Iterator[dict[str, Any]]:
        try:
            for message in map(self.ray.get, self.stream):
                if "file" not in message:
                    yield message
                    continue
                (path := self.output / message["file"]).parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab" if message["at"] else "wb") as file:
                    file.write(message["bytes"])
        except self.ray.exceptions.RayTaskError as error:
            yield {"crash": f"{error}\n"}
        except self.ray.exceptions.RayError:
            yield {"exit": 1}
        except OSError as error:
            yield {"error": f"The result could not be stored ({error}). Nothing built before is lost."}

    def ask_to_stop(self) -> None:
        self.actor.ask_to_stop.remote()


@contextmanager
def _team(cluster: Ray, store: Store, log: Log, job: Job, size: int) -> Iterator[list[launch.Worker]]:
    ray, gpus = connect(cluster), int(cluster.device == "gpu")
    parcels = {
        path: {name: file.read_bytes() for name, file in _files(Path(path)).items()}
        for key, path in job.folders.items()
        if key != "run" and not Path(path).is_relative_to(store.root / "results")
    }
    with ExitStack() as started:
        group = ray.util.placement_group([{"CPU": cluster.cpus, "GPU": gpus}] * size)
        started.callback(ray.util.remove_placement_group, group)
        while not group.wait(30):
            log(
                f"Waiting for Ray to find {size} x ({cluster.cpus} cores, {gpus} GPUs). "
                f"`ray.device` and `ray.cpus` in {FILE} set that."
            )
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        kind = ray.remote(num_cpus=cluster.cpus, num_gpus=gpus, max_concurrency=2)(_Rank)
        actors = [kind.options(scheduling_strategy=strategy(group, rank)).remote() for rank in range(size)]
        try:
            places = ray.get([actor.place.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            raise launch.WorkerLost(
                f"{error}\nA worker could not start; install lm_assets on every node."
            ) from None
        log(f"Running on the Ray nodes {', '.join(node for node, *_ in places)}.")
        workers: list[launch.Worker] = []
        for rank, actor in enumerate(actors):
            # Ray shows each actor its own GPU alone.
            settings = launch.rank_settings(rank, size, 0, 1, "tcp://{}:{}".format(*places[0][1:]))
            settings |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
            stream = actor.run.remote(store.url, job, parcels, settings)
            workers.append(_RemoteWorker(ray, actor, stream, Path(job.output)))
        yield workers


def _files(path: Path) -> dict[str, Path]:
    return {"": path} if path.is_file() else small_files(path)
