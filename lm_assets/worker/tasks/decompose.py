"""Runs EVA's pass."""

from typing import cast

from lm_assets.models.adapters.target_layers import only_linear, target_layers
from lm_assets.models.adapters.trainable_targets import trainable_targets
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.eva.svd_pass import run_pass
from lm_assets.progress import Log
from lm_assets.worker.job import DecomposeTask, Job
from lm_assets.worker.metrics import SvdMetrics
from lm_assets.worker.tasks.setup import machine, training_network


def run(job: Job[DecomposeTask], group: ProcessGroup, log: Log) -> SvdMetrics:
    assert job.adapter
    network = training_network(job, job.task.data, job.load_tokenizer(), group, log)
    targets = trainable_targets(network, target_layers(network.model, job.adapter), job.adapter)
    examples, count = job.task.data.examples("train"), job.adapter.stored_components
    metrics = run_pass(network, only_linear(targets), examples, job.adapter.eva, count, job.output, log)
    return cast(SvdMetrics, metrics | machine(job, group))
