"""Follows a batch job from outside: passes on its log and its place in the queue, and says how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lm_assets.backends.slurm.message_file import poll_interval
from lm_assets.backends.slurm.queue import Entry, Unreachable
from lm_assets.backends.slurm.submission import Submission, wait_for_sbatch
from lm_assets.backends.supervision import RESUME, WorkerLost, grace_seconds
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.worker.messages import Finished, LogLine, Refused

_LINES_SHOWN = 10
_LONGEST_FOR_FILES, _LONGEST_FOR_QUEUE = 2, 30
_LOST = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
_ADVICE = {"TIMEOUT": "; raise its `time`, or `save_seconds`", "OUT_OF_MEMORY": "; raise its `memory`"}


def follow_job(submission: Submission, log: Log, check_cancelled: Callable[[], None] = lambda: None) -> Any:
    """Relays a job's log until it ends, and returns its metrics. `check_cancelled` raises to end the wait."""
    messages, changed, state = submission.messages(), time.monotonic(), ""
    backlog = messages.read_new()
    notices = [line for line in backlog[:-_LINES_SHOWN] if isinstance(line, LogLine) and line.notice]
    backlog = [*notices, *backlog[-_LINES_SHOWN:]]
    retry = 0.0
    while True:
        check_cancelled()
        entry, ended, now = None, False, state
        if time.monotonic() >= retry:
            try:
                entry = submission.entry(poll_interval(changed, _LONGEST_FOR_QUEUE))
                ended, now = not entry or entry.ended, f"{entry}."
            except Unreachable as error:
                now = f"{error} {submission.label} is not affected, so the wait goes on."
                retry = time.monotonic() + poll_interval(changed, _LONGEST_FOR_QUEUE)
        pending = [*backlog, *messages.read_new()]  # Read after the queue, so that none is missed.
        if now != state and not ended:
            changed, state = time.monotonic(), now
            if not submission.record["index"]:  # Only an array's first task logs its state.
                pending.insert(0 if entry and entry.state == "RUNNING" else len(pending), LogLine(state))
        for message in pending:
            match message:
                case LogLine():
                    log(message.line())
                case Finished(metrics):
                    return metrics
                case Refused():
                    raise message.error(f"\nThat was {submission.label}.")
        if ended:
            raise (WorkerLost if entry and entry.state in _LOST else UserError)(_ending(submission, entry))
        backlog = []
        time.sleep(poll_interval(changed, _LONGEST_FOR_FILES))


def cancel_job(submission: Submission, log: Log) -> None:
    """Cancels a job, and waits while it saves. A second interrupt ends the wait."""
    messages, started = submission.messages(), time.monotonic()
    messages.read_new()
    try:
        wait_for_sbatch(submission.store)
        submission.queue.cancel()
        while (
            (entry := submission.entry()) and not entry.ended and time.monotonic() - started < grace_seconds()
        ):
            time.sleep(poll_interval(started, _LONGEST_FOR_FILES))
    except Unreachable as error:
        return log(f"{error} {submission.label} may still run; cancel it with scancel.")
    last = [line.text for line in messages.read_new() if isinstance(line, LogLine) and line.saved_at]
    log(" ".join([*last, f"{submission.label} was cancelled.", RESUME]))
    if (not entry or entry.ended) and not submission.outcome():
        submission.remove()


def _ending(submission: Submission, entry: Entry | None) -> str:
    if entry:
        text = f"{entry}{_ADVICE.get(entry.state, '')}. {RESUME}"
    else:
        text = f"{submission.label} left the queue without a result. {RESUME}"
    with suppress(OSError):
        if lines := submission.log_file.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]:
            return "\n  ".join([f"{text}\n{submission.store.shown(submission.log_file)} ends:", *lines])
    if entry and entry.state == "FAILED" and not submission.log_file.exists():
        return f"{text} It left no log; check that the nodes see {submission.store.project}."
    return text
