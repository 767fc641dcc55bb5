"""Submits a job or an array, through submitit."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from lm_assets.backends.slurm.message_file import poll_interval
from lm_assets.backends.slurm.options import warning_seconds
from lm_assets.backends.slurm.queue import Unreachable, slurm
from lm_assets.backends.slurm.submission import log_folder, submitting_lock
from lm_assets.backends.worker_process import python_module
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.settings import FILE, Slurm
from lm_assets.store.store import Store

_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_JWT")
# sbatch names the limit first, and then gives one sentence for any limit of an account.
_TOO_MANY_JOBS = re.compile(r"(Max|Grp)Submit|^Batch job submission failed: [^(]*\(job submit limit")
NO_ROOM = "Slurm takes no more of your jobs for now. Waiting for some to end."
LONGEST_PAUSE = 60
"""The most seconds between two attempts to submit a job for which there was no room."""


class JobRefused(UserError):
    """sbatch has not taken a job."""


class QueueFull(JobRefused):
    """The user has as many jobs as the cluster allows, and so the job may be taken once some have ended."""


def new_name(fingerprint: str) -> str:
    return f"lm-assets-{fingerprint[:12]}-{uuid4().hex[:8]}"


def submitter(store: Store, cluster: Slurm) -> Callable[[str, list[str], list[str]], str]:
    """Checks that jobs can be submitted, and returns a function of a name, options and fingerprints."""
    try:
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError, FailedSubmissionError
    except ImportError:
        raise UserError(f"{FILE}: slurm: needs submitit; run `pip install 'lm-assets[slurm]'`.") from None
    for program in ("sbatch", "squeue", "scancel", "srun", "flock"):
        if not shutil.which(program):
            raise UserError(
                f"{FILE}: slurm: there is no `{program}` here; build on the cluster's login node."
            )
    if re.search(r"[%\\\n]", str(store.project)):
        raise UserError(
            f"Slurm cannot keep its logs in {store.project}; use a path without % or a backslash."
        )

    def submit(name: str, options: list[str], fingerprints: list[str]) -> str:
        array, scripts = any(option.startswith("--array=") for option in options), []
        printed = log_folder(store) / f"{'%A_%a' if array else '%j'}_0_log.out"
        fixed = [f"--job-name={name}", f"--chdir={store.project}", f"--output={printed}", "--requeue"]
        fixed.append(f"--signal=B:USR2@{warning_seconds(cluster)}")

        class Executor(SlurmExecutor):
            def _make_submission_command(self, script: Path) -> list[str]:
                # As arguments, options need no quoting, and they win over the SBATCH_ variables.
                scripts.append(script)
                sbatch = ["env", *_outer_job(), "sbatch", *options, *fixed, str(script)]
                return ["flock", str(submitting_lock(store)), *sbatch]

        log_folder(store).mkdir(exist_ok=True)
        executor = Executor(log_folder(store))
        setup = ["set -e", *cluster.setup]
        executor.update_parameters(setup=setup, use_srun=False, stderr_to_stdout=True, time=None, wckey=None)
        command = [*python_module("lm_assets.backends.slurm.batch"), name, str(store.project), *fingerprints]
        had_jobs = _has_jobs()
        try:
            # `submit` gives a job its work only after sbatch returns, which a killed command would never do.
            return executor._submit_command(f"exec {shlex.join(command)}").job_id
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).split()).replace("sbatch: error: ", "")
            refusal = QueueFull if had_jobs and _TOO_MANY_JOBS.search(reason) else JobRefused
            raise refusal(f"sbatch refused the job ({reason}). Check `slurm` in {FILE}.") from None
        finally:
            for script in scripts:
                script.unlink(missing_ok=True)

    return submit


def when_there_is_room(submit: Callable[[], str], log: Log) -> str:
    """Calls `submit` until the user's other jobs leave room for one more."""
    since = None
    while True:
        with suppress(QueueFull):
            return submit()
        if since is None:
            since = time.monotonic()
            log(NO_ROOM)
        time.sleep(1 + poll_interval(since, LONGEST_PAUSE))


def _has_jobs() -> bool:
    """Whether the user has a job in the queue, other than one that this command runs in."""
    with suppress(Unreachable):
        listed = slurm("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A").split()
        return bool(set(listed) - {os.environ.get("SLURM_JOB_ID")})
    return False


def _outer_job() -> list[str]:
    """Options for `env` that unset the variables of an enclosing job, which would affect the new one."""
    names = [
        name for name in os.environ if name.startswith("SLURM_") and not name.startswith(_CLUSTER_VARIABLES)
    ]
    return [f"--unset={name}" for name in names if "SLURM_JOB_ID" in os.environ]
