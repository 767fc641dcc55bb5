"""Every private import and patch of Dagster. Check this file when Dagster is upgraded."""

import subprocess
import time
from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks import asset_check_evaluation
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution import compute_logs
from dagster._core.execution.api import execute_run
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext
from dagster._core.storage.sqlite_storage import DagsterSqliteStorage
from dagster._utils.interrupts import capture_interrupts, raise_interrupts_as

SqliteStorage = DagsterSqliteStorage
TargetData = asset_check_evaluation.AssetCheckEvaluationTargetMaterializationData


def cli_instance(command: str) -> AbstractContextManager[dg.DagsterInstance]:
    """The instance that Dagster's commands would use in the working directory, with its `.env` applied."""
    from dagster._cli.utils import get_possibly_temporary_instance_for_cli

    return get_possibly_temporary_instance_for_cli(command)


def execute(instance: dg.DagsterInstance, job: dg.JobDefinition, keys: set[dg.AssetKey], **run: Any) -> bool:
    """Materializes these assets in this process, and returns whether the run succeeded."""
    selected = job.get_subset(asset_selection=keys)
    with capture_interrupts():
        created = instance.create_run_for_job(selected, asset_selection=frozenset(keys), **run)
        return execute_run(InMemoryJob(job), created, instance).success


def backfill_selections(instance: dg.DagsterInstance) -> list[Any]:
    """The asset selection of each backfill that is in progress."""
    backfills = instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED]))
    return [backfill.asset_selection for backfill in backfills]


def unsettled_backfills(instance: dg.DagsterInstance, limit: int) -> list[str]:
    """The ids of the latest backfills that are in progress or count as failed."""
    wanted = BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED, BulkActionStatus.COMPLETED_FAILED])
    return [backfill.backfill_id for backfill in instance.get_backfills(wanted, limit=limit)]


def drop_from_backfill(instance: dg.DagsterInstance, backfill_id: str, keys: Set[dg.AssetKey]) -> None:
    """Makes a backfill forget whatever it has not materialized of these assets."""
    if not (backfill := instance.get_backfill(backfill_id)) or not (data := backfill.asset_backfill_data):
        return
    dropped = data.target_subset.filter_asset_keys(keys) - data.materialized_subset
    if dropped.is_empty:
        return
    data = data._replace(
        target_subset=data.target_subset - dropped,
        requested_subset=data.requested_subset - dropped,
        failed_and_downstream_subset=data.failed_and_downstream_subset - dropped,
    )
    if backfill.status == BulkActionStatus.COMPLETED_FAILED and data.failed_and_downstream_subset.is_empty:
        backfill = backfill.with_status(BulkActionStatus.COMPLETED_SUCCESS)
    instance.update_backfill(backfill._replace(asset_backfill_data=data))


def shared_with_runs(key: str, load: Callable[[], str]) -> str | None:
    """In a code server, calls `load`. In a run, returns what its server's call gave. Elsewhere, None."""
    if not DefinitionsLoadContext.is_set():
        return None
    context = DefinitionsLoadContext.get()
    if context.load_type == DefinitionsLoadType.RECONSTRUCTION:
        return context.reconstruction_metadata.get(key)
    context.add_to_pending_reconstruction_metadata(key, loaded := load())
    return loaded


def silence_log_watchers() -> None:
    """Dagster watches each log's `tail` with a Python process, which would answer Ctrl-C with a traceback."""
    quiet = partial(subprocess.Popen, stderr=subprocess.DEVNULL)
    vars(compute_logs)["subprocess"] = SimpleNamespace(Popen=quiet)


def sleep_while_waiting_for_a_pool() -> None:
    """The in-process executor would otherwise spin while it waits for a slot, and ignore Ctrl-C."""

    def pause(self: InstanceConcurrencyContext) -> float:
        with raise_interrupts_as(dg.DagsterExecutionInterruptedError):
            time.sleep(0.2)
        return 0

    InstanceConcurrencyContext.interval_to_next_pending_claim_check = pause  # type: ignore[method-assign]


def before_dispose(instance: dg.DagsterInstance, callback: Callable[[], None]) -> None:
    dispose = instance.dispose

    def dispose_after_callback() -> None:
        callback()
        dispose()

    instance.dispose = dispose_after_callback  # type: ignore[method-assign]
