"""Runs jobs as Ray actors, and files as Ray tasks."""

from contextlib import AbstractContextManager
from typing import Any

from lm_assets.backends.backend import Backend, FileTask
from lm_assets.backends.local import LocalBackend
from lm_assets.backends.ray.actors import start_actors
from lm_assets.backends.ray.file_tasks import build_on_ray
from lm_assets.backends.supervision import Worker
from lm_assets.progress import Log
from lm_assets.recipe.settings import Ray
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.worker.job import Job

_TASKS_IN_FLIGHT = 256


class RayBackend(Backend):
    restarts = 3

    def __init__(self, store: Store, cluster: Ray) -> None:
        super().__init__(store)
        self.cluster, self.remote_device = cluster, cluster.device

    def start(self, job: Job[Any], processes: int, log: Log) -> AbstractContextManager[list[Worker]]:
        return start_actors(self.cluster, self.store, job, processes, log)

    def files_at_once(self, spread: bool) -> int:
        return _TASKS_IN_FLIGHT

    def build_file(self, task: FileTask, log: Log) -> Result:
        if task.portable:
            return build_on_ray(self.cluster, self.store, task, log)
        return LocalBackend(self.store).build_file(task, log)
