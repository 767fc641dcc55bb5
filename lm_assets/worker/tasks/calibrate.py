"""Saves a model's `output`, with its confidence calibrated on the validation split."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lm_assets.data.images.media import loaded_media
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import UserError
from lm_assets.evaluation.calibration import fit_calibration
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.label_probability import label_log_probability
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampling import Request
from lm_assets.inference.strict_tools import BadTool, offered_tools
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.progress import Log
from lm_assets.worker.job import CalibrateTask, Job, ModelOutput
from lm_assets.worker.tasks.setup import give_images, model_to_score


@torch.no_grad()
def run(job: Job[CalibrateTask], group: ProcessGroup, log: Log) -> dict[str, Any]:
    """For weights that are stored already. A training run calls `calibrated` itself."""
    output, tokenizer = job.task.output, job.load_tokenizer()
    model = model_to_score(job, job.task.trained, tokenizer, group, bool(job.task.images))
    longest = max(len(question["asks"]["ids"]) + _room(question["asks"]) for question in output.questions)
    generator = Generator.of(model, stop_tokens(model, tokenizer, conversations=True), longest)
    give_images(generator.network, job.task.images, tokenizer)
    calibrated(output, generator, tokenizer, log).write(job.output)
    return {}


def check_constraint(spec: OutputSpec, tokenizer: Any, stops: list[int]) -> None:
    """Raises before training if the model could not be held to its `output` afterwards."""
    try:
        Constraints(tokenizer, ReplyReader(tokenizer).form, stops).of(spec, opened=False)
    except BadSchema as fault:
        raise UserError(f"output: {fault}.") from None


def calibrated(output: ModelOutput, generator: Generator, tokenizer: Any, log: Log) -> OutputSpec:
    if not output.questions:
        return output.spec
    log(f"Calibrating the confidence on {len(output.questions):,} validation rows.")
    reader, asked = ReplyReader(tokenizer), [question["asks"] for question in output.questions]
    constraints = Constraints(tokenizer, reader.form, sorted(generator.stops))
    requests = {}
    for at, asks in enumerate(asked):
        with suppress(BadTool):  # A row's bad tool must not lose a finished run.
            held = constraints.of(output.spec, asks.get("opened", False), offered_tools(asks))
            media = loaded_media(asks.get("media", ()))
            requests[at] = Request(asks["ids"], _room(asks), constraint=held, media=media)
    if skipped := len(asked) - len(requests):
        log(f"{skipped:,} of them are left out, since calls cannot be held to their strict tools.")
    probabilities, right = [], []
    for at, answer in zip(requests, generator.answer(list(requests.values())), strict=True):
        question, asks = output.questions[at], asked[at]
        reply = reader.read(answer.tokens, asks.get("opened", False), asks.get("tools"), False, output.spec)
        label = output.spec.label_of(reply.content)
        if (probability := label_log_probability(answer, label, tokenizer)) is not None:
            probabilities.append(probability)
            right.append(label == question["reference"])
    return replace(output.spec, calibration=fit_calibration(probabilities, right))


def _room(asks: dict[str, Any]) -> int:
    return asks["room"] + asks.get("thinking", 0)
