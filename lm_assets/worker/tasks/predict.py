"""Puts an evaluation's questions to a model."""

import json
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.inference.sampling import Answer, Request
from lm_assets.inference.scoring import segment_losses
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, Job, PredictTask
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import model_to_score

_BATCH = {"cpu": 16, "cuda": 64}
"""Questions whose losses are found, or whose answers are saved, at once."""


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

        def keep(found: dict[str, Any]) -> None:
            cache.add(found)
            done.update(key for key in found if key in waiting)
            progress.update(len(done))

        if "ids" in asked[0]:
            _answer(model, tokenizer, task.form, waiting, size, keep)
        else:
            longest = max(len(ids) for asks in waiting.values() for ids, _ in asks["segments"])
            plain = getattr(model, "get_base_model", lambda: model)()
            network, order = Network(plain, job.train.precision, longest, None), list(waiting)
            for batch in (order[at : at + size] for at in range(0, len(order), size)):
                found = _losses(network, [waiting[key]["segments"] for key in batch])
                keep(dict(zip(batch, found, strict=True)))
    (job.output / PREDICTIONS).write_text("".join(json.dumps(cache.known[key]) + "\n" for key in keys))
    return {"examples": len(keys), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


def _answer(
    model: Any, tokenizer: Any, form: str, waiting: dict[str, Any], size: int, keep: Callable[[Any], None]
) -> None:
    order = sorted(waiting, key=lambda key: -len(waiting[key]["ids"]))
    requests = [Request(waiting[key]["ids"], waiting[key]["room"]) for key in order]
    keys = dict(zip(map(id, requests), order, strict=True))
    found: dict[str, Any] = {}

    def watch(answer: Answer) -> None:
        if answer.done:
            found[keys.pop(id(answer.request))] = {"text": tokenizer.decode(answer.tokens)}
            written = {"tokens": answer.tokens, "ended": answer.stop is not None}
            found[hash_value([form, answer.request.prompt])] = written
            if len(keys) % size == 0:
                keep(found)
                found.clear()

    longest = max(len(request.prompt) + request.room for request in requests)
    Generator.of(model, stop_tokens(model, tokenizer, conversations=True), longest).answer(requests, watch)


def _losses(network: Network, questions: list[list[Any]]) -> list[dict[str, Any]]:
    """The summed loss of each question's segments."""
    segments = [Segment(np.array(ids), np.array(mask, bool)) for own in questions for ids, mask in own]
    losses = iter(segment_losses(network, segments))
    return [{"losses": list(islice(losses, len(own)))} for own in questions]
