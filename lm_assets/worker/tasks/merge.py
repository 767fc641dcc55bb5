"""Folds a trained result into a plain model."""

from typing import cast

from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.export.merging import save_merged
from lm_assets.progress import Log
from lm_assets.worker.job import Job, MergeTask
from lm_assets.worker.metrics import MergeMetrics


def run(job: Job[MergeTask], group: ProcessGroup, log: Log) -> MergeMetrics:
    task, added = job.task, job.tokenizer.add_tokens
    found = save_merged(
        job.base, task.trained, job.model, added, task.probe, task.dtype, job.tokenizer_folder, job.output
    )
    return cast(MergeMetrics, found)
