"""How the submitted jobs stand, for `status` and `gc`, whether or not a command is following them."""

from dataclasses import dataclass

from lm_assets.backends.slurm.queue import Entry, Queue, Unreachable
from lm_assets.backends.slurm.submission import Submission, submissions
from lm_assets.store.store import Store
from lm_assets.worker.messages import Finished, LogLine, Refused

_FRESH_SECONDS = 10


@dataclass(frozen=True)
class Standing:
    state: str
    """`queued`, `running`, `finished`, `stopped` or `unknown`."""
    reason: str
    needs: list[str]
    """Fingerprints, its own among them."""
    progress: str = ""
    """Its last line about training."""


def standings(store: Store) -> dict[str, Standing]:
    queues: dict[str, Queue] = {}
    found = {}
    for own in submissions(store):
        own.queue = queues.setdefault(own.record["name"], own.queue)
        try:
            standing = _standing(own)
        except FileNotFoundError:  # Its result has just been stored.
            continue
        if standing:
            found[own.fingerprint] = standing
    return found


def _standing(submission: Submission) -> Standing | None:
    """None where sbatch gave no job."""
    entry: Entry | None = None
    state, reason = "stopped", f"{submission.label} left the queue without a result"
    try:
        entry = submission.entry(_FRESH_SECONDS)
    except Unreachable as error:
        state, reason = "unknown", f"{submission.label} was submitted, but {error}"
    messages = submission.messages().news()
    lines = [own.text for own in messages if isinstance(own, LogLine) and own.progress]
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
    return Standing(state, reason, [submission.fingerprint, *submission.record["needs"]], "".join(lines[-1:]))
