"""The main process of a batch job. It runs the work to its end, whether or not a command is watching."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_assets.backends.backend import FileTask, FileWork
from lm_assets.backends.slurm.allocation import Allocation
from lm_assets.backends.slurm.queue import Unreachable, slurm
from lm_assets.backends.slurm.submission import Submission
from lm_assets.backends.supervision import GRACE, RESUME
from lm_assets.errors import UserError, first_line
from lm_assets.progress import SavedOnStop
from lm_assets.store.store import Store
from lm_assets.worker.messages import Finished, LogLine, Refused

_TIME_IS_SHORT, _SIGNALS = signal.SIGUSR2, (signal.SIGUSR2, signal.SIGTERM)
_MOST_ATTEMPTS_UNSAVED = 3


class _Signalled(BaseException):
    pass


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)


def _interrupt(number: int, _: Any) -> None:
    _ignore_signals()
    raise _Signalled(number)


class _Attempt:
    """One start of a job. Each requeue is another attempt."""

    def __init__(self, submission: Submission) -> None:
        self.submission, self.messages, self.work = submission, submission.messages(), submission.work()
        self.id, self.saved = os.environ["SLURM_JOB_ID"], False
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
            self.id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"

    def log(self, line: str) -> None:
        if isinstance(line, SavedOnStop):  # Without its advice, which is for a run that a user has stopped.
            self.saved, line = True, SavedOnStop(line.step)
        self.messages.send(LogLine.of(line))

    def run(self) -> Finished | Refused | None:
        """Returns the job's outcome, or None if it is cancelled or requeued."""
        try:
            try:
                for number in _SIGNALS:
                    signal.signal(number, _interrupt)
                return Finished({**self._do_work(), "slurm_job": self.id})
            finally:
                _ignore_signals()
        except _Signalled as stop:
            return None if self._is_ending() else self._requeue(stop.args[0] == _TIME_IS_SHORT)
        except UserError as error:
            return None if self._is_ending() else Refused.of(error)
        except OSError as error:
            return Refused(
                f"A node could not use a file ({first_line(error)}). Nothing built before is lost."
            )

    def _do_work(self) -> Any:
        work, output = self.work, self.submission.output
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        if isinstance(work, FileTask):
            spread = work.spread and os.environ.get("SLURM_CPUS_PER_TASK", "1") != "1"
            return work.build(FileWork(output, work.inputs, self.log, spread))
        os.environ[GRACE] = str(work.save_seconds)
        return Allocation(self.submission.store).run(work.job, self.log, work.processes)

    def _is_ending(self) -> bool:
        """Whether Slurm is cancelling or requeueing the job. Requeueing it then would undo a cancel."""
        with suppress(Unreachable):
            return not ((entry := self.submission.entry()) and entry.state == "RUNNING")
        return False

    def _requeue(self, out_of_time: bool) -> Refused | None:
        tally = self.submission.folder / "turns_unsaved"
        if self.saved:
            tally.unlink(missing_ok=True)
        elif out_of_time:
            if isinstance(self.work, FileTask):
                return Refused(f"{self.work.label} needs more time; raise `slurm.data.time`.")
            with tally.open("a") as marks:
                marks.write("|")
            if tally.stat().st_size >= _MOST_ATTEMPTS_UNSAVED:
                return Refused(
                    f"The job reached its time limit {_MOST_ATTEMPTS_UNSAVED} times without a checkpoint; "
                    f"raise `slurm.time`, or `slurm.save_seconds`. {RESUME}"
                )
        why = "is near its time limit" if out_of_time else "is being pre-empted"
        self.log(f"Slurm job {self.id} {why}, and requeues itself.")
        try:
            slurm("scontrol", "requeue", self.id)
        except Unreachable as error:
            return Refused(f"The job could not be requeued: {error} {RESUME}")
        return None


def main(name: str, project: str, *fingerprints: str) -> int:
    index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    submission = Submission(Store(Path(project)), fingerprints[index])
    if submission.record.get("name") != name:
        print(f"{submission.folder} is gone, or belongs to a later job.", file=sys.stderr)
        return 1
    if not (outcome := submission.outcome()) and (outcome := _Attempt(submission).run()):
        submission.messages().send(outcome)
    return 0 if isinstance(outcome, Finished) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
