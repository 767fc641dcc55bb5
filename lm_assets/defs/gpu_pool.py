"""The pool that lets one job at a time use the GPU."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

import dagster as dg
import psutil

POOL = "gpu"
GPU_OP: dict[str, Any] = {"pool": POOL, "tags": {"lm_assets/gpu": "true"}}

_OWNER = "lm_assets/process"
_POLL_SECONDS = 3


def watch_pool(instance: dg.DagsterInstance, run_id: str, whole_run: bool) -> None:
    """A run that is killed keeps its slot for ever, so each run frees those of the dead while it lives."""
    if not instance.event_log_storage.supports_global_concurrency_limits:
        return
    name = f"pool-watch-{run_id}"
    if any(thread.name == name for thread in threading.enumerate()):  # Each asset of a run calls this.
        return
    if whole_run:  # Under another executor, this process ends while its run goes on.
        instance.add_run_tags(run_id, {_OWNER: _identity(psutil.Process())})
    _free_slots_of_the_dead(instance)

    def watch() -> None:
        with suppress(Exception):  # The instance is closed when the run ends.
            while (run := instance.get_run_by_id(run_id)) and not run.is_finished:
                _free_slots_of_the_dead(instance)
                time.sleep(_POLL_SECONDS)

    threading.Thread(target=watch, name=name, daemon=True).start()


def _identity(process: psutil.Process) -> str:
    return f"{socket.gethostname()}:{process.pid}:{process.create_time() - psutil.boot_time():.0f}"


def _free_slots_of_the_dead(instance: dg.DagsterInstance) -> None:
    storage = instance.event_log_storage
    for run_id in storage.get_concurrency_run_ids():
        run = instance.get_run_by_id(run_id)
        if run and not run.is_finished:
            if not _has_died(run.tags.get(_OWNER, "")):
                continue
            instance.report_run_failed(run, "The run's process was killed.")
        storage.free_concurrency_slots_for_run(run_id)


def _has_died(owner: str) -> bool:
    host, _, rest = owner.partition(":")
    if host != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(rest.partition(":")[0]))
        return _identity(process) != owner or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
