"""Scores the rows that a run reaches with the model that it starts from. Known scores are not computed."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from lm_assets.data.dataset.index import Segment
from lm_assets.data.dataset.mismatches import mismatched
from lm_assets.data.dataset.order import shuffled
from lm_assets.data.dataset.remote_examples import in_batches, read_ahead
from lm_assets.errors import UserError
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.models import fallbacks
from lm_assets.models.adapters.continued import ContinuedAdapter
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.progress import Log, Progress
from lm_assets.training.objectives.reference import ReferenceScores, content_key, log_probabilities
from lm_assets.training.out_of_memory import retrying
from lm_assets.worker.job import Job, ReferenceTask
from lm_assets.worker.metrics import ReferenceMetrics
from lm_assets.worker.tasks.setup import training_network

_SEQUENCES_AT_ONCE = 64


def run(job: Job[ReferenceTask], group: ProcessGroup, log: Log) -> ReferenceMetrics | None:
    task = job.task
    cache = PredictionCache(task.run.path, task.run.url, f"reference-{task.form}/answers")
    # Another job may add to the cache between two processes' reading it.
    known = set(group.all_gather([*cache.known] if group.is_main else [])[0])
    keys: dict[str, None] = {}
    unknown = (entry for entry in _each_once(_sequences(job, group, log), keys) if entry[0] not in known)
    batches, count = iter(lambda: dict(islice(unknown, _SEQUENCES_AT_ONCE * group.world_size)), {}), 0
    if first := next(batches, None):
        network = training_network(job, task.data, job.load_tokenizer(), group, log)
        if task.starting_adapter:
            ContinuedAdapter(network.model, task.starting_adapter)
        elif job.adapter:  # The kernels that training uses are faster, and round as it will.
            fuse(network.model.requires_grad_(False))
        for batch in chain([first], batches):
            scores = retrying(partial(log_probabilities, network, [*batch.values()]), network, "scoring", log)
            if not all(map(math.isfinite, scores)):
                raise UserError(
                    "The starting model gives an answer a log-probability that is not finite; "
                    "check its weights, or set `train.precision: fp32`."
                )
            if group.is_main:
                cache.add(dict(zip(batch, scores, strict=True)))
            count += len(batch)
    if not group.is_main:
        return None
    ReferenceScores.write(job.output, {key: cache.known[key] for key in keys})
    return {
        "sequences": len(keys),
        "computed": count,
        "reused": len(keys) - count,
        "fallbacks": fallbacks.reasons(),
    }


def _sequences(job: Job[ReferenceTask], group: ProcessGroup, log: Log) -> Iterator[Segment]:
    task = job.task
    examples, held_out = task.data.examples("train"), task.data.examples("validation")
    reached = sorted(shuffled(len(examples), job.train.seed, 0)[: task.rows].tolist())
    progress, done = Progress(log, "Scoring with the reference", len(reached) + len(held_out)), 0
    for split, indices in ((examples, reached), (held_out, range(len(held_out)))):
        batches = in_batches(indices, _SEQUENCES_AT_ONCE * group.world_size)
        for index in chain.from_iterable(read_ahead(split, batches, group, neighbours=task.mismatches)):
            progress.update(done := done + 1)
            yield from split[index]
            yield from mismatched(split, index) if task.mismatches else ()


def _each_once(segments: Iterator[Segment], seen: dict[str, None]) -> Iterator[tuple[str, Segment]]:
    for segment in segments:
        if (key := content_key(segment)) not in seen:
            seen[key] = None
            yield key, segment
