"""Runs a job's task in this process."""

from collections.abc import Callable
from typing import Any

from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.hardware import memory
from lm_assets.progress import Log
from lm_assets.worker import job as jobs
from lm_assets.worker.tasks import (
    answer,
    calibrate,
    decompose,
    encode,
    harness,
    initialise,
    logits,
    merge,
    play,
    predict,
    reference,
    train,
)

_TASKS: dict[type, Callable[[jobs.Job[Any], ProcessGroup, Log], Any]] = {
    jobs.InitialiseTask: initialise.run,
    jobs.MergeTask: merge.run,
    jobs.LogitsTask: logits.run,
    jobs.EncodeTask: encode.run,
    jobs.DecomposeTask: decompose.run,
    jobs.ReferenceTask: reference.run,
    jobs.TrainTask: train.run,
    jobs.CalibrateTask: calibrate.run,
    jobs.PredictTask: predict.run,
    jobs.PlayTask: play.run,
    jobs.AnswerTask: answer.run,
    jobs.HarnessTask: harness.run,
}


def run_task(job: jobs.Job[Any], group: ProcessGroup, log: Log) -> Any:
    fallbacks.report_to(log)
    memory.allow(group.device, job.train.memory_gb)
    return _TASKS[type(job.task)](job, group, log)
