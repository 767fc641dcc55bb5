"""Puts an evaluation's questions to a model."""

import json
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.structure import without_peft
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.training.objectives.reference import log_probabilities
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, Job, PredictTask
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import answer_all, model_to_score

_BATCH = {"cpu": 16, "cuda": 64}
"""Questions whose losses are computed, or whose answers are saved, at once."""


@torch.no_grad()
def run(job: Job[PredictTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    task = job.task
    with (task.questions / QUESTIONS).open() as lines:
        asked = [json.loads(line)["asks"] for line in lines]
    tokenizer, cache = job.load_tokenizer(), PredictionCache(task.run.path, task.run.url)
    keys = [hash_value([task.form, asks]) for asks in asked]
    waiting = {key: asks for key, asks in zip(keys, asked, strict=True) if key not in cache.known}
    for key, asks in list(waiting.items()) if "ids" in asked[0] else ():
        # A greedy answer that was written with another limit serves, unless that limit cut it too short.
        written = cache.known.get(hash_value([task.form, asks["ids"]]))
        if written and (written["ended"] or len(written["tokens"]) >= asks["room"]):
            cache.known[key] = {"text": tokenizer.decode(written["tokens"][: asks["room"]])}
            del waiting[key]
    if waiting:
        model = model_to_score(job, task.trained, tokenizer, group)
        size, progress = _BATCH.get(group.device.type, 16), Progress(log, "Evaluating", len(waiting))
        done: set[str] = set()

        def keep(batch: dict[str, Any]) -> None:
            cache.add(batch)
            done.update(key for key in batch if key in waiting)
            progress.update(len(done))

        if "ids" in asked[0]:
            _answer(model, tokenizer, task.form, waiting, size, keep)
        else:
            _score(model, job.train.precision, waiting, size, keep)
    (job.output / PREDICTIONS).write_text("".join(json.dumps(cache.known[key]) + "\n" for key in keys))
    return {"examples": len(keys), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


def _answer(
    model: Any, tokenizer: Any, form: str, waiting: dict[str, Any], size: int, keep: Callable[[Any], None]
) -> None:
    order = sorted(waiting, key=lambda key: -len(waiting[key]["ids"]))
    requests = {key: Request(waiting[key]["ids"], waiting[key]["room"]) for key in order}
    unsaved: dict[str, Any] = {}
    left = set(requests)

    def note(key: str, answer: Answer) -> None:
        left.remove(key)
        unsaved[key] = {"text": tokenizer.decode(answer.tokens)}
        written = {"tokens": answer.tokens, "ended": answer.stop is not None}
        unsaved[hash_value([form, answer.request.prompt])] = written
        if len(left) % size == 0:
            keep(unsaved)
            unsaved.clear()

    answer_all(model, tokenizer, requests, note)


def _score(
    model: Any, precision: str, waiting: dict[str, Any], size: int, keep: Callable[[Any], None]
) -> None:
    """Computes the summed loss of each question's segments."""
    longest = max(len(ids) for asks in waiting.values() for ids, _ in asks["segments"])
    network, keys = Network(without_peft(model), precision, longest, None), list(waiting)
    for start in range(0, len(keys), size):
        batch = {key: waiting[key]["segments"] for key in keys[start : start + size]}
        segments = [Segment(np.array(ids), np.array(mask, bool)) for ids, mask in chain(*batch.values())]
        losses = (-score for score in log_probabilities(network, segments, streams=False))
        keep({key: {"losses": list(islice(losses, len(parts)))} for key, parts in batch.items()})
