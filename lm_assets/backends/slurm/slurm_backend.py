"""Runs jobs as Slurm batch jobs, and files as job arrays."""

import math
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_assets.backends.backend import FileTask
from lm_assets.backends.local import LocalBackend
from lm_assets.backends.slurm.arrays import LONGEST_ARRAY, Arrays
from lm_assets.backends.slurm.following import cancel_job, follow_job
from lm_assets.backends.slurm.options import check, job_options
from lm_assets.backends.slurm.sbatch import new_name, submitter, when_there_is_room
from lm_assets.backends.slurm.submission import ModelWork, Submission
from lm_assets.backends.supervision import WorkerLost
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.settings import Slurm
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.worker.job import AnswerTask, Job, Metrics, Task
from lm_assets.worker.messages import Finished


class SlurmBackend(LocalBackend):
    """Submits jobs to Slurm. Source files are built on this machine unless `slurm.data` is set."""

    restarts = 3

    def __init__(self, store: Store, cluster: Slurm) -> None:
        super().__init__(store)
        check(cluster)
        self.cluster, self.remote_device, self._arrays = cluster, cluster.device, Arrays(store, cluster)
        self._local_files = threading.Semaphore(super().files_at_once(spread=True))

    def warm_up(self, processes: int) -> None:
        pass

    def precision(self, wanted: str) -> str:
        """Resolves `auto` to fp32 for CPU nodes, which may lack this machine's bf16 instructions."""
        on_cpus = wanted == "auto" and self.remote_device == "cpu"
        return "fp32" if on_cpus else super().precision(wanted)

    def run(self, job: Job[Task[Metrics]], log: Log, processes: int = 1) -> Metrics:
        submission, restarts = Submission(self.store, job.output.name), self.restarts
        while True:
            submitted = submission.is_active_or_finished()
            try:
                if submitted:
                    log(f"Found {submission.label}, which an earlier command submitted.")
                else:
                    self._submit(submission, job, processes, log)
                metrics = follow_job(submission, log)
            except WorkerLost:  # This cluster does not requeue such a job.
                if (restarts := restarts - 1) < 0:
                    raise
                log(f"{submission.entry(max_age=math.inf)}. Submitting it again.")
                continue
            except UserError:
                if submission.record and not isinstance(submission.outcome(), Finished):
                    submission.withdraw()
                raise
            except BaseException as error:
                if submission.record and not isinstance(error, Exception):  # Ctrl-C, SIGTERM or a cancel.
                    cancel_job(submission, log)
                raise
            submission.collect(job.output)
            if not isinstance(job.task, AnswerTask):
                return metrics
            # One build may ask several times, and the replies are kept elsewhere.
            answered = submission.work().job.task.requests
            submission.remove()
            if job.task.requests.keys() <= answered.keys():
                return metrics

    def _submit(self, submission: Submission, job: Job[Any], processes: int, log: Log) -> None:
        options, submit = job_options(self.cluster, processes), submitter(self.store, self.cluster)
        name, needs = new_name(submission.fingerprint), []

        def need(path: Path) -> Path:
            if path.is_relative_to(self.store.root):
                needs.append(path.name)
            return path

        job.moved(job.output, need, need)
        work = ModelWork(replace(job, output=submission.output), processes, self.cluster.save_seconds)
        submission.prepare(name, 0, work, needs)
        submission.note(id=when_there_is_room(lambda: submit(name, options, [submission.fingerprint]), log))
        log(f"Submitted {submission.label}. What it prints goes to {self.store.shown(submission.log_file)}.")

    def files_at_once(self, spread: bool) -> int:
        return LONGEST_ARRAY if self.cluster.data else super().files_at_once(spread)

    def build_file(self, task: FileTask, log: Log) -> Result:
        if not self.cluster.data:
            return super().build_file(task, log)
        if task.portable and not task.inputs:  # Its source is on the network, which the nodes may lack.
            with self._local_files:
                return super().build_file(task, log)
        submission = Submission(self.store, task.identity["fingerprint"])
        inputs = [Result(result.path, result.manifest) for result in task.inputs]
        with self._arrays.submitted(submission, replace(task, inputs=inputs), log) as check_cancelled:
            try:
                metrics = follow_job(submission, log, check_cancelled)
            except UserError:
                submission.withdraw()
                raise
        submission.log_file.unlink(missing_ok=True)

        def collect(folder: Path) -> Any:
            submission.collect(folder)
            return metrics

        return self.store.build(task.identity, collect)

    def cancel_files(self) -> None:
        self._arrays.cancel()

    def release(self, fingerprint: str) -> None:
        if self.store.writable and (submission := Submission(self.store, fingerprint)).record:
            submission.withdraw()
