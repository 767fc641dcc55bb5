"""Turns rows into what a model is asked. A question's `asks` field holds the model's input."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.data import corpus
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.json_rows import row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.formats import formatted
from lm_assets.data.records.prompts import plain_messages, prompt_and_reference, row_as_json
from lm_assets.data.records.record import Message, Record
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.data.tokenizing.sides import Side
from lm_assets.errors import UserError
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.evaluation.choices import multiple_choice
from lm_assets.recipe.schema import Evaluation

if TYPE_CHECKING:
    from lm_assets.data.tokenizing.record_encoder import RecordEncoder

Question = dict[str, Any]

_NEW_TOKENS = {"exact_match": 64, "gsm8k": 512, "math": 2048}
_FREE_TEXT_TOKENS = 256


def for_loss(folder: Path, chosen: NDArray | None, max_length: int) -> Iterator[Question]:
    """Segments to score, as in validation: a conversation is truncated, and a text is cut into windows."""
    shard = Shard(folder)
    rows, chats = shard.column("row"), shard.column("chat")
    for index in range(len(rows)) if chosen is None else np.flatnonzero(chosen).tolist():
        segments = [
            [ids[window].tolist(), mask[window].astype(int).tolist()]
            for ids, mask, side in shard.sequences_with_sides(index, end=max_length if chats[index] else None)
            for window in (slice(at, at + max_length) for at in range(0, len(ids), max_length))
            if side != Side.REJECTED and mask[window][1:].any()
        ]
        if segments:
            yield {"row": int(rows[index]), "asks": {"segments": segments}}


def for_preference(folder: Path, chosen: NDArray | None, max_length: int) -> Iterator[Question]:
    """The pairs and thumbs that training would keep."""
    shard = Shard(folder)
    rows, kept = shard.column("row"), shard.column("least_length") <= max_length
    for index in np.flatnonzero(kept if chosen is None else kept & chosen).tolist():
        sequences = shard.sequences_with_sides(index, end=max_length)
        yield {
            "row": int(rows[index]),
            "sides": [side.name.lower() for *_, side in sequences],
            "asks": {"segments": [[ids.tolist(), mask.astype(int).tolist()] for ids, mask, _ in sequences]},
        }


def for_generation(
    name: str,
    records: Path,
    hashes: set[int] | None,
    entry: Evaluation,
    encoder: "RecordEncoder",
    context: int,
) -> Iterator[Question]:
    """Prompts to answer. A row needs a reference answer only if the metric is a built-in rule."""
    rule = RULES.get(entry.metric)
    for row, digest, record in corpus.read_records(records):
        if (hashes is not None and digest not in hashes) or (record.rejected and not record.chosen):
            continue
        try:
            messages, reference = _question_and_reference(record)
            if rule and reference is None:
                raise BadRow("is a prompt with no answer to score against", "add one")
            if rule and (reference := rule.reference(reference or "")) is None:
                raise BadRow(f"its answer lacks {rule.needs}", "add one, or use `metric: exact_match`")
            if entry.prompt:
                asked = entry.prompt.replace("{question}", messages[-1]["content"])
                messages[-1] = {"role": messages[-1]["role"], "content": asked}
            prompt, ids = encoder.prompt(messages, record.tools, entry.cue)
            if len(ids) >= context:
                raise BadRow(f"has {len(ids):,} tokens, which fill the model's context", "shorten it")
        except BadRow as fault:
            raise UserError(f"{name}, row {row}: {fault}.") from None
        max_new_tokens = min(
            entry.max_new_tokens or _NEW_TOKENS.get(entry.metric, _FREE_TEXT_TOKENS), context - len(ids)
        )
        question: Question = {"row": row, "prompt": prompt, "reference": reference}
        if not rule or rule.graded:
            question["messages"] = plain_messages(messages)
        if entry.function and record.fields:
            question["fields"] = json.loads(record.fields)
        yield question | {"asks": {"ids": ids, "room": max_new_tokens}}


def _question_and_reference(record: Record) -> tuple[list[Message], str | None]:
    if not record.messages:
        raise BadRow("is a text, with no answer to score", "use `metric: loss`, or name its `columns`")
    if record.fields:
        return prompt_and_reference(record)
    last = max(at for at, message in enumerate(record.messages) if message["role"] == "assistant")
    if not last:
        raise BadRow("has nothing before its answer", "add a question")
    return record.messages[:last], record.messages[last]["content"]


def fields_by_row(file: SourceFile, code: str | None, rows: set[int]) -> dict[int, dict[str, Any]]:
    read = enumerate(islice(read_rows(file.path, file.source, lambda _: None), max(rows)), 1)
    return {
        row: json.loads(row_as_json(_value(raw, file.source.format, code)))
        for row, (_, raw) in read
        if row in rows
    }


def _value(raw: Any, format_name: str | None, code: str | None) -> Any:
    return formatted(format_name, code, row_value(raw)) if format_name else row_value(raw)


def for_choices(
    file: SourceFile, code: str | None, entry: Evaluation, tokenizer: Any, context: int
) -> Iterator[Question]:
    """Tokens are split between question and choice as lm-evaluation-harness splits them."""
    row, source = 0, file.source
    try:
        for row, (_, raw) in enumerate(read_rows(file.path, source, lambda _: None), 1):
            if not (value := _value(raw, source.format, code)):
                continue
            question = multiple_choice(value, entry)
            prompt = (entry.prompt or "Question: {question}\nAnswer:").replace("{question}", question.text)
            start, segments = tokenizer.encode(prompt.rstrip()), []
            for choice in question.choices:
                ending = tokenizer.encode(f"{prompt} {choice}")[len(start) :]
                if not 0 < len(ending) < context:
                    raise BadRow("has a choice that is longer than the model's context, or has no token")
                ids, mask = start + ending, [0] * len(start) + [1] * len(ending)
                segments.append([ids[-context:], mask[-context:]])
            shown = {"row": row, "prompt": prompt, "choices": question.choices, "reference": question.answer}
            yield shown | {"asks": {"segments": segments}}
    except BadRow as fault:
        raise UserError(f"{file.name}, row {row}: {fault}.") from None
    except BadFile as fault:
        raise UserError(f"{file.name}: {fault}.") from None
