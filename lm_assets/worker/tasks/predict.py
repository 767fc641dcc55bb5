"""Puts an evaluation's questions to a model."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.data.images.media import loaded_media
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import UserError
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.label_probability import label_log_probability
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampler import Sampler
from lm_assets.inference.sampling import Answer, Constraint, Request
from lm_assets.inference.strict_tools import BadTool, is_held, offered_tools
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.structure import without_peft
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.store.hashing import hash_value
from lm_assets.training.objectives.reference import log_probabilities
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, Job, PredictTask
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.samplers import stored_model_sampler
from lm_assets.worker.tasks.setup import give_images, model_to_score

_BATCH = {"cpu": 16, "cuda": 64}
"""Questions whose losses are computed, or whose answers are saved, at once."""

Asks = dict[str, Any]
"""A question's input to the model."""
See = Callable[[Network], None]
"""Gives a network the questions' images, if they have any."""


@torch.no_grad()
def run(job: Job[PredictTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    task = job.task
    with (task.questions / QUESTIONS).open() as lines:
        asked = [*map(_with_place, map(json.loads, lines))]
    tokenizer, cache = job.load_tokenizer(), PredictionCache(task.run.path, task.run.url, prefer=_progress)
    size = _BATCH.get(group.device.type, 16)
    if "ids" in asked[0]:
        answers = _Answers(tokenizer, cache, task.form, OutputSpec.read(task.questions))
        sampler = partial(
            stored_model_sampler, job, group, tokenizer, task.trained, task.images, task.sampler, log
        )
        computed = answers.complete(asked, sampler, size, log)
        predictions = list(map(answers.prediction, asked))
    else:
        keys = [hash_value([task.form, asks]) for asks in asked]
        waiting = {key: asks for key, asks in zip(keys, asked, strict=True) if key not in cache.known}
        if computed := len(waiting):
            model = model_to_score(job, task.trained, tokenizer, group, bool(task.images))
            see = partial(give_images, images=task.images, tokenizer=tokenizer)
            _score(model, see, job.train.precision, waiting, size, cache, log)
        predictions = [cache.known[key] for key in keys]
    (job.output / PREDICTIONS).write_text("".join(json.dumps(entry) + "\n" for entry in predictions))
    return {"examples": len(asked), "computed": computed, "fallbacks": fallbacks.reasons()}


def _with_place(question: dict[str, Any]) -> Asks:
    """A question's input. One that has tools also says where its row is, for an error about them."""
    place = f"{question.get('source')}, row {question.get('row')}"
    return question["asks"] | ({"place": place} if "tools" in question["asks"] else {})


class _Answers:
    """Greedy answers, kept as tokens by their prompts. A higher limit carries on from what is kept."""

    def __init__(self, tokenizer: Any, cache: PredictionCache, form: str, output: OutputSpec | None) -> None:
        self.tokenizer, self.cache, self.output = tokenizer, cache, output
        self.form = hash_value([form, output.identity]) if output else form
        self._asks: dict[str, Asks] = {}
        self.reader = ReplyReader(tokenizer)
        self._kept: dict[str, list[int]] = {}
        """The tokens that each request carries on from."""

    def complete(self, asked: list[Asks], open_sampler: Callable[[int], Sampler], size: int, log: Log) -> int:
        """Writes what is missing, and returns how many answers that took. A thought earns a second round."""
        if not (requests := self._missing(asked)):
            return 0
        longest = max(len(asks["ids"]) + asks["room"] + asks.get("thinking", 0) for asks in asked)
        written = set[str]()
        with closing(open_sampler(longest)) as sampler:
            constraints = Constraints(self.tokenizer, self.reader.form, sampler.stops)
            while requests:
                for key, asks in self._asks.items():
                    requests[key] = replace(requests[key], constraint=self._constraint(constraints, asks))
                self._write(sampler, requests, size, Progress(log, "Evaluating", len(requests)))
                written.update(requests)
                requests = self._missing(asked)
        return len(written)

    def _constraint(self, constraints: Constraints, asks: Asks) -> Constraint | None:
        try:
            return constraints.of(self.output, asks.get("opened", False), offered_tools(asks))
        except BadTool as fault:
            raise UserError(f"{asks['place']}: {fault}.") from None
        except BadSchema as fault:
            raise UserError(f"{asks.get('place', 'output')}: the schema of a reply {fault}.") from None

    def prediction(self, asks: Asks) -> dict[str, Any]:
        tokens, ended = self._within(asks, self._limit(asks))
        reply = self._read(asks, tokens, ended)
        parsed = {"content": reply.content, **reply.besides_content(), "cut_off": reply.cut_off}
        if (
            ended
            and (probability := self.cache.known.get(self._key(asks), {}).get("log_probability")) is not None
        ):
            parsed["log_probability"] = probability
        return {"text": self.tokenizer.decode(tokens)} | parsed

    def _missing(self, asked: list[Asks]) -> dict[str, Request]:
        """A request for the rest of each answer that has neither ended nor reached its limit."""
        requests: dict[str, Request] = {}
        self._asks.clear()
        for asks in sorted(asked, key=lambda asks: (-len(asks["ids"]), asks["room"])):
            tokens, ended = self._within(asks, limit := self._limit(asks))
            key = self._key(asks)
            if not ended and len(tokens) < limit and not self.cache.known.get(key, {}).get("stuck"):
                # A constraint follows a reply from its start.
                tokens = [] if is_held(self.output, offered_tools(asks)) else tokens
                media = loaded_media(asks.get("media", ()))
                requests[key] = Request(asks["ids"] + tokens, limit - len(tokens), media=media)
                self._asks[key], self._kept[key] = asks, tokens
        return requests

    def _write(self, sampler: Sampler, requests: dict[str, Request], size: int, progress: Progress) -> None:
        unsaved: dict[str, Any] = {}
        left = {Answer(request): key for key, request in requests.items()}

        def note(answer: Answer) -> None:
            key = left.pop(answer)
            unsaved[key] = {"tokens": self._kept[key] + answer.tokens, "ended": answer.stop is not None}
            unsaved[key] |= {"stuck": True} if answer.stuck else {}
            if self.output and self.output.labels:
                label = self.output.label_of(self._read(self._asks[key], answer.tokens, True).content)
                unsaved[key]["log_probability"] = label_log_probability(answer, label, self.tokenizer)
            if len(left) % size == 0:
                self.cache.add(unsaved)
                unsaved.clear()
                progress.update(len(requests) - len(left))

        sampler.write(list(left), note)

    def _limit(self, asks: Asks) -> int:
        """An answer that runs out of room after it has begun to think gets the room for thinking too."""
        tokens, ended = self._within(asks, room := asks["room"])
        ran_out = not ended and len(tokens) >= room
        thinks = ran_out and "thinking" in asks and self._read(asks, tokens, ended).reasoning
        return room + asks["thinking"] if thinks else room

    def _within(self, asks: Asks, limit: int) -> tuple[list[int], bool]:
        """The kept tokens up to a limit, and whether the token that stopped them fits within it too."""
        if kept := self.cache.known.get(self._key(asks)):
            return kept["tokens"][:limit], kept["ended"] and len(kept["tokens"]) < limit
        # The first stored format has only an answer's text, under its prompt and limit.
        if kept := self.cache.known.get(hash_value([self.form, {"ids": asks["ids"], "room": asks["room"]}])):
            tokens = self.tokenizer.encode(kept["text"], add_special_tokens=False)
            return tokens, len(tokens) < asks["room"]
        return [], False

    def _read(self, asks: Asks, tokens: list[int], ended: bool) -> Parts:
        return self.reader.read(tokens, asks.get("opened", False), asks.get("tools"), not ended, self.output)

    def _key(self, asks: Asks) -> str:
        held_to = [tools] if (tools := offered_tools(asks)) and is_held(self.output, tools) else []
        images = [{"media": asks["media"]}] if "media" in asks else []
        return hash_value([self.form, asks["ids"], *held_to, *images])


def _progress(entry: dict[str, Any]) -> tuple[bool, int]:
    """How far a kept answer got. One that was carried on is kept twice."""
    return entry.get("ended", False), len(entry.get("tokens", ()))


def _segments(asks: Asks) -> list[Segment]:
    media = asks.get("media") or [()] * len(asks["segments"])
    return [
        Segment(np.array(ids), np.array(mask, bool), media=loaded_media(images))
        for (ids, mask), images in zip(asks["segments"], media, strict=True)
    ]


def _score(
    model: Any, see: See, precision: str, waiting: dict[str, Any], size: int, cache: PredictionCache, log: Log
) -> None:
    """Computes the summed loss of each question's segments."""
    longest = max(len(ids) for asks in waiting.values() for ids, _ in asks["segments"])
    network, keys = Network(without_peft(model), precision, longest, None), list(waiting)
    see(network)
    progress = Progress(log, "Evaluating", len(keys))
    for start in range(0, len(keys), size):
        batch = {key: _segments(waiting[key]) for key in keys[start : start + size]}
        segments = list(chain(*batch.values()))
        losses = (-score for score in log_probabilities(network, segments, streams=False))
        cache.add({key: {"losses": list(islice(losses, len(parts)))} for key, parts in batch.items()})
        progress.update(start + len(batch))
