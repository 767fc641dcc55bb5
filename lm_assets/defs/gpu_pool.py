"""The pool that lets one job at a time use the GPU."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import dagster as dg

from lm_assets.defs import internals
from lm_assets.defs.run_health import end_killed_runs, record_process
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_settings

POOL = "gpu"

_POLL_SECONDS = 3
_TERMINATED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


def gpu_op(project: Path) -> dict[str, Any]:
    """The options of an op that runs a model. Slurm queues jobs itself, so it needs no pool."""
    pool: str | None = POOL
    with suppress(UserError):  # The op says what is wrong with the settings.
        pool = None if load_settings(project).slurm else POOL
    return {"pool": pool, "tags": {"lm_assets/gpu": "true"}}


def watch_pool(instance: dg.DagsterInstance, run_id: str, in_process: bool) -> None:
    """Starts a thread that frees the slots of killed runs, which Dagster would leave taken for ever."""
    if not instance.event_log_storage.supports_global_concurrency_limits:
        return
    name = f"pool-watch-{run_id}"
    if any(thread.name == name for thread in threading.enumerate()):  # Each asset of a run calls this.
        return
    if in_process:  # Under another executor, this process ends while its run goes on.
        record_process(instance, run_id)
        internals.sleep_while_waiting_for_a_pool()
    _free_slots_of_dead_runs(instance)
    closing = threading.Event()

    def watch() -> None:
        with suppress(Exception):  # A history that is out of reach is the run's to report.
            while (run := instance.get_run_by_id(run_id)) and run.status == dg.DagsterRunStatus.STARTED:
                _free_slots_of_dead_runs(instance)
                if closing.wait(_POLL_SECONDS):
                    return
            # The UI can signal only the runs that it launched.
            if in_process and run and run.status in _TERMINATED and not run.remote_job_origin:
                os.kill(os.getpid(), signal.SIGINT)

    def stop_watching() -> None:
        """A temporary history is removed next, which fails if a query makes SQLite's files there again."""
        closing.set()
        watcher.join()

    (watcher := threading.Thread(target=watch, name=name, daemon=True)).start()
    internals.before_dispose(instance, stop_watching)


def _free_slots_of_dead_runs(instance: dg.DagsterInstance) -> None:
    end_killed_runs(instance)
    storage = instance.event_log_storage
    for run_id in storage.get_concurrency_run_ids():
        if not (run := instance.get_run_by_id(run_id)) or run.is_finished:
            storage.free_concurrency_slots_for_run(run_id)
