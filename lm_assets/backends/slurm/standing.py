"""The state of each submitted job, for `status` and `gc`, whether or not a command is following them."""

from dataclasses import dataclass

from lm_assets.backends.slurm.queue import Entry, Queue, Unreachable
from lm_assets.backends.slurm.submission import Submission, submissions
from lm_assets.store.store import Store
from lm_assets.worker.messages import Finished, LogLine, Refused

_FRESH_SECONDS = 10


@dataclass(frozen=True)
class JobState:
    state: str
    """`queued`, `running`, `finished`, `stopped` or `unknown`."""
    reason: str
    needs: list[str]
    """The fingerprints of its result and of its inputs."""
    progress: str = ""
    """The job's last progress line."""


def job_states(store: Store) -> dict[str, JobState]:
    queues: dict[str, Queue] = {}
    by_fingerprint = {}
    for submission in submissions(store):
        submission.queue = queues.setdefault(submission.record["name"], submission.queue)
        try:
            standing = _standing(submission)
        except FileNotFoundError:  # Its result has just been stored.
            continue
        if standing:
            by_fingerprint[submission.fingerprint] = standing
    return by_fingerprint


def _standing(submission: Submission) -> JobState | None:
    """A submission's state, or None if sbatch never created its job."""
    entry: Entry | None = None
    state, reason = "stopped", f"{submission.label} left the queue without a result"
    try:
        entry = submission.entry(_FRESH_SECONDS)
    except Unreachable as error:
        state, reason = "unknown", f"{submission.label} was submitted, but {error}"
    messages = submission.messages().read_new()
    lines = [message.text for message in messages if isinstance(message, LogLine) and message.progress]
    match messages[-1:]:
        case [Finished()]:
            state, reason = "finished", f"{submission.label} has finished; build again to store its result"
        case [Refused(text)]:
            state, reason = "stopped", f"{submission.label} failed: {text.splitlines()[-1]}"
        case _ if entry:
            state = "stopped" if entry.ended else "queued" if entry.state == "PENDING" else "running"
            reason = str(entry)
        case _ if state == "stopped" and "id" not in submission.record:
            return None
    return JobState(state, reason, [submission.fingerprint, *submission.record["needs"]], "".join(lines[-1:]))
