"""Puts an evaluation's questions to a model."""

import json
from itertools import islice
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.inference.generating import greedy_batch, stop_tokens
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.inference.scoring import segment_losses
from lm_assets.models import fallbacks
from lm_assets.models.network import Network
from lm_assets.models.process_group import ProcessGroup
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, Job, PredictTask
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import model_to_score

_BATCH = {"cpu": 16, "cuda": 64}


@torch.no_grad()
def run(job: Job[PredictTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    task = job.task
    with (task.questions / QUESTIONS).open() as lines:
        asked = [json.loads(line)["asks"] for line in lines]
    tokenizer, cache = job.load_tokenizer(), PredictionCache(task.run.path, task.run.url)
    keys = [hash_value([task.form, asks]) for asks in asked]
    waiting = {key: asks for key, asks in zip(keys, asked, strict=True) if key not in cache.known}
    if waiting:
        model = model_to_score(job, task.trained, tokenizer, group)
        generating, size = "ids" in asked[0], _BATCH[group.device.type]
        if generating:
            stops = stop_tokens(model, tokenizer, conversations=True)
        else:
            longest = max(len(ids) for asks in waiting.values() for ids, _ in asks["segments"])
            network = Network(
                getattr(model, "get_base_model", lambda: model)(), job.train.precision, longest, None
            )
        progress = Progress(log, "Evaluating", len(waiting))
        order = sorted(waiting, key=lambda key: -len(waiting[key].get("ids", ())))
        while order:
            # One batch has one limit on new tokens, and only a prompt that nears the context's end differs.
            room = waiting[order[0]].get("room")
            batch = [key for key in order[:size] if waiting[key].get("room") == room]
            order = order[len(batch) :]
            if generating:
                written = greedy_batch(model, [waiting[key]["ids"] for key in batch], room, stops)
                found = [{"text": tokenizer.decode(ids)} for ids in written]
            else:
                found = _losses(network, [waiting[key]["segments"] for key in batch])
            cache.add(dict(zip(batch, found, strict=True)))
            progress.update(len(waiting) - len(order))
    (job.output / PREDICTIONS).write_text("".join(json.dumps(cache.known[key]) + "\n" for key in keys))
    return {"examples": len(keys), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


def _losses(network: Network, questions: list[list[Any]]) -> list[dict[str, Any]]:
    """The summed loss of each question's segments."""
    segments = [Segment(np.array(ids), np.array(mask, bool)) for own in questions for ids, mask in own]
    losses = iter(segment_losses(network, segments))
    return [{"losses": list(islice(losses, len(own)))} for own in questions]
