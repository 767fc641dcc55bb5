"""A recipe's `output`, settled against its training data. These files lie in the `training_set` result."""

import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lm_assets.data.corpus import read_records
from lm_assets.data.dataset.index import Fate
from lm_assets.data.limits import BadRow
from lm_assets.data.output.rows import trained_replies
from lm_assets.data.output.spec import MAX_LABELS, OutputSpec, label_key
from lm_assets.data.records.inline_thoughts import thought_and_answer
from lm_assets.data.records.record import Record
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation.questions import Prompter
from lm_assets.models.families.context import context_length
from lm_assets.recipe.schema import Evaluation

_CALIBRATION_QUESTIONS = "calibration_questions.json"
_CALIBRATION_ROWS = 2_000


@dataclass(frozen=True)
class IndexedFile:
    name: str
    corpus: Path
    shard: Path
    fates: np.ndarray

    def records(self, *fates: Fate) -> Iterator[tuple[int, Record]]:
        hashes = set(read_columns(self.shard, ["hash"])[0][np.isin(self.fates, fates)].tolist())
        rows = read_records(self.corpus) if hashes else ()
        return ((row, record) for row, digest, record in rows if digest in hashes)


def write_output_files(resolved: ResolvedRecipe, files: list[IndexedFile], folder: Path) -> None:
    """Writes the spec, and for labels the validation rows as questions to calibrate on."""
    rules = resolved.output_rules
    places, reasoning = dict[str, str](), False
    for file in files:
        for row, record in file.records(Fate.TRAIN, Fate.VALIDATION):
            for reply in trained_replies(record, rules.last_turn):
                thought, answer = thought_and_answer(reply)
                reasoning |= bool(thought)
                if rules.labels is True and not reply.get("tool_calls"):
                    places.setdefault(answer.strip(), f"{file.name}, row {row}")
            if len(places) > MAX_LABELS:
                raise UserError(
                    f"output.labels: the data has more than the limit of {MAX_LABELS:,} different answers; "
                    "name the label's field under `columns`, or remove `output`."
                )
    labels = _checked(places) if rules.labels is True else rules.labels or ()
    spec = OutputSpec(labels, json.loads(rules.schema or "null"), rules.tool_calls, reasoning)
    spec.write(folder)
    if labels:
        questions = list(islice(_questions(resolved, files, spec), _CALIBRATION_ROWS))
        (folder / _CALIBRATION_QUESTIONS).write_text(json.dumps(questions))


def calibration_questions(training_set: Path) -> list[dict[str, Any]]:
    path = training_set / _CALIBRATION_QUESTIONS
    return json.loads(path.read_bytes()) if path.exists() else []


def _checked(places: dict[str, str]) -> tuple[str, ...]:
    """Within a file, spellings have been made one. Between files, only the user can choose."""
    if not places:
        raise UserError("output.labels: no training row has an answer; list the labels, or add answers.")
    first: dict[str, str] = {}
    for label in places:
        if (other := first.setdefault(label_key(label), label)) != label:
            raise UserError(
                f"output.labels: {other!r} ({places[other]}) and {label!r} ({places[label]}) differ only in "
                "case or spaces; list the labels, spelt as the model should write them."
            )
    return tuple(sorted(places))


def _questions(resolved: ResolvedRecipe, files: list[IndexedFile], spec: OutputSpec) -> Iterator[Any]:
    images = resolved.image_setup if resolved.has_images else None
    encoder = pickle.loads(resolved.tokenizer.pickled(resolved.recipe.data, images))
    context = context_length(resolved.config) or 1 << 20
    prompter = Prompter(Evaluation(metric="labels"), encoder, context, spec)
    held_out = chain.from_iterable(file.records(Fate.VALIDATION) for file in files)
    for record in (record for _, record in held_out if record.chosen or not record.rejected):
        try:
            question = prompter.question(record)
        except BadRow:  # A text, or a prompt without an answer.
            continue
        if not question.get("wants_calls"):
            yield {"reference": question["reference"], "asks": question["asks"]}
