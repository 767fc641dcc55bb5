"""Puts an evaluation's questions to a model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm_assets.data.index import Segment
from lm_assets.models.batches import group, lay_out
from lm_assets.models.generating import greedy_batch, stop_tokens
from lm_assets.models.loading import load_result
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.training.answers import Answers
from lm_assets.training.job import PREDICTIONS, QUESTIONS, Job
from lm_assets.training.ranks import Ranks

_BATCH = {"cpu": 16, "cuda": 64}
_LOGIT_ROWS = 256


def model_to_score(job: Job, tokenizer: Any, ranks: Ranks) -> Any:
    dtype = torch.bfloat16 if job.train.precision == "bf16" else torch.float32
    trained = job.folder("trained") if "trained" in job.folders else None
    added = job.tokenizer.add_tokens
    return load_result(job.folder("base"), trained, job.model, tokenizer, added, dtype, ranks.device).eval()


@torch.no_grad()
def predict(job: Job, ranks: Ranks, log: Log) -> dict[str, Any]:
    with (job.folder("questions") / QUESTIONS).open() as lines:
        asked = [json.loads(line)["asks"] for line in lines]
    tokenizer, answers = job.load_tokenizer(), Answers(job.folder("run"), job.run_url)
    keys = [hash_value([job.options["form"], asks]) for asks in asked]
    waiting = {key: asks for key, asks in zip(keys, asked, strict=True) if key not in answers.known}
    if waiting:
        model = model_to_score(job, tokenizer, ranks)
        generating, size = "ids" in asked[0], _BATCH[ranks.device.type]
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
            answers.add(dict(zip(batch, found, strict=True)))
            progress.update(len(waiting) - len(order))
    Path(job.output, PREDICTIONS).write_text("".join(json.dumps(answers.known[key]) + "\n" for key in keys))
    return {"examples": len(keys), "computed": len(waiting)}


def _losses(network: Network, questions: list[list[Any]]) -> list[dict[str, Any]]:
    """The summed loss of each question's segments."""
    asked = [[Segment(np.array(ids), np.array(mask, bool)) for ids, mask in own] for own in questions]
    sums: dict[int, float] = {}
    for members in group([s for own in asked for s in own], network.micro_batch_tokens, network.packed):
        batch = lay_out(members, network.packed, network.device)
        hidden, head = network.decode(batch)
        chunks = zip(
            hidden[batch.predicting].split(_LOGIT_ROWS), batch.labels.split(_LOGIT_ROWS), strict=True
        )
        each = torch.cat(
            [torch.nn.functional.cross_entropy(head(x).float(), y, reduction="none") for x, y in chunks]
        )
        parts = each.double().split([int(segment.mask[1:].sum()) for segment in members])
        sums |= {id(segment): float(part.sum()) for segment, part in zip(members, parts, strict=True)}
    return [{"losses": [sums[id(segment)] for segment in own]} for own in asked]
