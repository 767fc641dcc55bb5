"""Creates a model with random weights."""

from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.loading import random_model
from lm_assets.progress import Log
from lm_assets.worker.job import InitialiseTask, Job
from lm_assets.worker.metrics import InitialiseMetrics


def run(job: Job[InitialiseTask], group: ProcessGroup, log: Log) -> InitialiseMetrics:
    tokenizer = job.load_tokenizer()
    model = random_model(job.base, job.model.config, tokenizer, job.train.seed, job.model.trust_remote_code)
    model.save_pretrained(job.output)
    return {"parameters": model.num_parameters()}
