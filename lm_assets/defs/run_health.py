"""Whether a run is still going, and how it ended. Dagster alone leaves a killed run "started" for ever."""

import socket
import time
from enum import Enum, auto

import dagster as dg
import psutil

_PROCESS = "lm_assets/process"
_Status = dg.DagsterRunStatus
_LAUNCHED = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]


class RunState(Enum):
    GOING = auto()
    """It is queued or running."""
    SUCCEEDED = auto()
    FAILED = auto()
    """One of its steps failed."""
    CANCELED = auto()
    """A user terminated it."""
    INTERRUPTED = auto()
    """It was stopped or killed from outside Dagster, or it never started."""


def record_process(instance: dg.DagsterInstance, run_id: str) -> None:
    """Says that the run lives as long as this process does."""
    instance.add_run_tags(run_id, {_PROCESS: f"{socket.gethostname()}:{_identity(psutil.Process())}"})


def end_killed_runs(instance: dg.DagsterInstance) -> None:
    """Records the end of each run whose process on this machine has gone."""
    for run in instance.get_runs(dg.RunsFilter(statuses=_LAUNCHED)):
        if run.tags.get(_PROCESS, "").startswith(f"{socket.gethostname()}:") and _process_is_gone(run):
            _record_end(instance, run.run_id)


def state_of(instance: dg.DagsterInstance, record: dg.RunRecord) -> RunState:
    """The state of a run that a sensor in this process requested. A lost one is recorded as ended."""
    run = record.dagster_run
    if run.status in _LAUNCHED and _is_lost(instance, record):
        _record_end(instance, run.run_id)
        run = instance.get_run_by_id(run.run_id) or run
    if run.status == _Status.FAILURE:
        ends = instance.all_logs(run.run_id, dg.DagsterEventType.RUN_FAILURE)
        causes = filter(None, (end.get_dagster_event().job_failure_data for end in ends))
        in_a_step = any(cause.first_step_failure_event for cause in causes)
        return RunState.FAILED if in_a_step else RunState.INTERRUPTED
    if run.status in (_Status.CANCELING, _Status.CANCELED):
        return RunState.CANCELED
    return RunState.SUCCEEDED if run.is_success else RunState.GOING


def start_is_overdue(instance: dg.DagsterInstance, since: float) -> bool:
    return time.time() - since > instance.run_monitoring_start_timeout_seconds > 0


def _is_lost(instance: dg.DagsterInstance, record: dg.RunRecord) -> bool:
    run = record.dagster_run
    if _PROCESS in run.tags:
        # This launcher runs it beside the sensor, even where a new container or network has renamed the host.
        return isinstance(instance.run_launcher, dg.DefaultRunLauncher) and _process_is_gone(run)
    overdue = start_is_overdue(instance, record.update_timestamp.timestamp())
    return overdue and not instance.get_run_step_stats(run.run_id)


def _record_end(instance: dg.DagsterInstance, run_id: str) -> None:
    # The run is read again, since it may have ended by itself just before its process did.
    if not (run := instance.get_run_by_id(run_id)) or run.is_finished:
        return
    report = instance.report_run_canceled if run.status == _Status.CANCELING else instance.report_run_failed
    report(run, "The run's process was killed.")


def _identity(process: psutil.Process) -> str:
    return f"{process.pid}:{process.create_time() - psutil.boot_time():.0f}"


def _process_is_gone(run: dg.DagsterRun) -> bool:
    identity = run.tags[_PROCESS].partition(":")[2]
    try:
        process = psutil.Process(int(identity.partition(":")[0]))
        return _identity(process) != identity or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
