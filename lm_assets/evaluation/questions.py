"""Turns rows into what a model is asked. A question's `asks` field holds the model's input."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.data import corpus
from lm_assets.data.dataset.lengths import Lengths
from lm_assets.data.images.media import Media
from lm_assets.data.images.rows import RowImages
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.readers.json_rows import row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.formats import formatted
from lm_assets.data.records.multiple_choice import FORMATS
from lm_assets.data.records.prompts import (
    plain_messages,
    prompt_and_reference,
    row_as_json,
    with_image_markers,
)
from lm_assets.data.records.record import IMAGE_MARK, Message, Record, images_of
from lm_assets.data.rejections import Rejections, rejection
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.data.tokenizing.sides import Side
from lm_assets.errors import UserError
from lm_assets.evaluation import choices
from lm_assets.evaluation.answer_rules import RULES, STRUCTURED_RULES
from lm_assets.evaluation.image_choices import ImageChoices
from lm_assets.evaluation.references import callable_tools, reference_of
from lm_assets.evaluation.review import conversation_text, reply_text
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.recipe.schema import Columns, Evaluation
from lm_assets.store.hashing import hash_value

if TYPE_CHECKING:
    from lm_assets.data.tokenizing.record_encoder import RecordEncoder

Question = dict[str, Any]

_NEW_TOKENS = {"exact_match": 64, "labels": 64, "gsm8k": 512, "math": 2048}
_FREE_TEXT_TOKENS = 256
_THINKING_TOKENS = 4096
_CALL_TOKENS = 32
"""For the markers around each of a reference's tool calls."""


def sampled(questions: Iterable[Question], limit: int | None) -> Iterator[Question]:
    """Those whose `identity` hashes lowest, in their order, and without that field.

    A larger limit contains a smaller one, and moving rows or mending their answers changes no sample.
    """
    repeats = Counter[Any]()

    def rank(entry: tuple[int, Question]) -> str:
        repeats[identity := entry[1]["identity"]] += 1
        return hash_value([identity, repeats[identity]])

    numbered = enumerate(questions)
    chosen = sorted(heapq.nsmallest(limit, numbered, key=rank), key=itemgetter(0)) if limit else numbered
    for _, question in chosen:
        del question["identity"]
        yield question


def for_loss(name: str, folder: Path, chosen: NDArray | None, lengths: Lengths) -> Iterator[Question]:
    """Segments to score, as in validation: a conversation's sequences, or the windows of a text."""
    shard = _within_context(name, Shard(folder), chosen, lengths)
    rows, chats, prompts = map(shard.column, ("row", "chat", "prompt_hash"))
    for index in range(len(rows)) if chosen is None else np.flatnonzero(chosen).tolist():
        max_length = lengths.conversation if chats[index] else lengths.block
        end = max_length if chats[index] else None
        sequences = [
            (ids[window], mask[window], side, media)  # Only a text has several windows, and it has no image.
            for ids, mask, side, media in shard.sequences_with_media(index, end=end)
            for window in (slice(at, at + max_length) for at in range(0, len(ids), max_length))
            if side != Side.REJECTED and mask[window][1:].any()
        ]
        if sequences:
            yield {"row": int(rows[index]), "identity": int(prompts[index])} | _to_score(sequences)


def _to_score(sequences: Sequence[tuple[NDArray, NDArray, Side, tuple[Media, ...]]]) -> Question:
    asks = {"segments": [[ids.tolist(), mask.astype(int).tolist()] for ids, mask, *_ in sequences]}
    if not any(media := [images for *_, images in sequences]):
        return {"asks": asks}
    return {"images": [image.image for image in max(media, key=len)], "asks": asks | {"media": media}}


def media_of(question: Question) -> list[Media]:
    """The images of its prompt, or of all its segments, before it is stored."""
    media = (asks := question["asks"]).get("media", [])
    return list(chain(*media) if "segments" in asks else media)


def _within_context(name: str, shard: Shard, chosen: NDArray | None, lengths: Lengths) -> Shard:
    beyond = shard.column("chat") & (shard.column("longest") > lengths.conversation)
    too_long = np.flatnonzero(beyond if chosen is None else beyond & chosen)
    if len(too_long) and not lengths.cuts:
        raise UserError(
            f"{name}, row {shard.row(int(too_long[0]))}: is longer than the model's context of "
            f"{lengths.conversation:,} tokens; split it, or set `data.max_length` to cut it."
        )
    return shard


def for_preference(name: str, folder: Path, chosen: NDArray | None, lengths: Lengths) -> Iterator[Question]:
    """The pairs and thumbs that training would keep."""
    shard, max_length = _within_context(name, Shard(folder), chosen, lengths), lengths.conversation
    rows, kept = shard.column("row"), shard.column("least_length") <= max_length
    prompts = shard.column("prompt_hash")
    for index in np.flatnonzero(kept if chosen is None else kept & chosen).tolist():
        sequences = shard.sequences_with_media(index, end=max_length)
        yield {
            "row": int(rows[index]),
            "identity": int(prompts[index]),
            "sides": [side.name.lower() for _, _, side, _ in sequences],
            **_to_score(sequences),
        }


class Prompter:
    """Makes prompts to answer. A row needs a reference answer only if the metric is a built-in rule."""

    def __init__(
        self, entry: Evaluation, encoder: "RecordEncoder", context: int, output: OutputSpec | None = None
    ) -> None:
        self.entry, self.encoder, self.context, self.output = entry, encoder, context, output
        self._longest_label = max(
            (len(label.encode()) for label in (output.labels if output else ())), default=0
        )
        self.form, self.rule = ReplyForm(encoder.conversations.template), RULES.get(entry.metric)

    def questions(self, records: Path, hashes: set[int] | None, rejections: Rejections) -> Iterator[Question]:
        """For a corpus's records, or for those with these hashes."""
        bad, count = [], 0
        for row, digest, record in corpus.read_records(records):
            count += 1
            if (hashes is None or digest in hashes) and (record.chosen or not record.rejected):
                try:
                    asked = _each_decision(record) if self.entry.metric == "tool_calls" else [record]
                    yield from [{"row": row} | self.question(part) for part in asked]
                except BadRow as fault:
                    bad.append(rejection(row, 0, fault, ""))
        rejections.add(bad)
        rejections.check(count)

    def question(self, record: Record) -> Question:
        entry, fields = self.entry, json.loads(record.fields or "{}")
        messages, reference = _question_and_reference(record, fields)
        question: Question = {"identity": record.task or hash_value(plain_messages(messages))}
        if entry.prompt:
            messages[-1] = _worded(messages[-1], entry.prompt)
        if entry.metric == "environment":
            return question | self._task(plain_messages(messages), reference, fields)
        question["prompt"], ids, media = self.encoder.prompt_with_media(
            messages, record.tools, self.form.unprompted + entry.cue
        )
        question |= {"images": [image.image for image in media]} if media else {}
        if len(ids) >= self.context:
            raise BadRow(f"has {len(ids):,} tokens, which fill the model's context", "shorten it")
        if not self.rule:
            question["reference"] = reply_text(reference) or None
        else:
            try:
                question["reference"], wants_calls = self.rule.expected(reference)
            except BadRow as fault:
                raise BadRow(f"{fault.cause} for `{entry.metric}` to compare with", fault.fix) from None
            question |= {"wants_calls": True} if wants_calls else {}
            if entry.metric == "labels" and self.output:
                question["reference"] = self.output.label_of(question["reference"]) or question["reference"]
        if not self.rule or self.rule.graded or entry.metric in STRUCTURED_RULES:
            question["messages"] = with_image_markers(plain_messages(messages))
        if entry.function and record.fields:
            question["fields"] = fields
        room = min(entry.max_new_tokens or self._room(reference), self.context - len(ids))
        extras = {
            "thinking": 0 if entry.max_new_tokens else min(_THINKING_TOKENS, self.context - len(ids) - room),
            "opened": self.form.leaves_thought_open(question["prompt"].removesuffix(entry.cue), entry.cue),
            "tools": callable_tools(record.tools, reference),
            "media": media,
        }
        if self.output and extras["tools"] and not record.tools:
            extras["tools_from_reference"] = True
        asks = {"ids": ids, "room": room} | {key: value for key, value in extras.items() if value}
        return question | {"asks": asks}

    def _task(self, messages: list[Message], reference: Parts, fields: dict[str, Any]) -> Question:
        """Its tokens are not known until the environment has given its tools, and added to the prompt."""
        media = self.encoder.prompt_with_media(messages)[2] if images_of(messages) else ()
        shown = with_image_markers(messages)
        about: Question = {
            "prompt": conversation_text(shown),
            "messages": shown,
            "reference": reply_text(reference) or None,
        }
        about |= {"images": [image.image for image in media]} if media else {}
        return about | {"fields": fields, "asks": {"messages": messages, "media": media}}

    def _room(self, reference: Parts) -> int:
        """The metric's usual length, or twice that of the reference if that is more."""
        text = reference.reasoning + reply_text(reference)
        length = len(self.encoder.tokenizer.encode(text, add_special_tokens=False))
        usual = _NEW_TOKENS.get(self.entry.metric, _FREE_TEXT_TOKENS)
        return max(
            usual, self._longest_label + _CALL_TOKENS, 2 * (length + _CALL_TOKENS * len(reference.calls))
        )


def _worded(message: Message, wording: str) -> Message:
    """The message within an entry's `prompt`. Its images come first, unless that has the question once."""
    worded = {"role": message["role"], "content": wording.replace("{question}", message["content"])}
    if not (images := message.get("images")):
        return worded
    if worded["content"].count(IMAGE_MARK) != len(images):
        worded["content"] = IMAGE_MARK * len(images) + worded["content"].replace(IMAGE_MARK, "")
    return worded | {"images": images}


def _each_decision(record: Record) -> list[Record]:
    """The conversation up to each reply that calls a tool or answers the user. Its last may do neither."""
    turns = record.messages or []
    ends = [
        at + 1
        for at, turn in enumerate(turns)
        if at and turn["role"] == "assistant" and turn.get("weight", 1)
        if turn.get("tool_calls") or turns[at - 1]["role"] == "user"
    ]
    return [Record(messages=turns[:end], tools=record.tools) for end in ends] or [record]


def _question_and_reference(record: Record, fields: dict[str, Any]) -> tuple[list[Message], Parts]:
    if not record.messages:
        raise BadRow("is a text, with no answer to score", "use `metric: loss`, or name its `columns`")
    if record.fields:
        messages, text = prompt_and_reference(record)
        return messages, reference_of(text, fields)
    last = max(at for at, message in enumerate(record.messages) if message["role"] == "assistant")
    if not last:
        raise BadRow("has nothing before its answer", "add a question")
    return record.messages[:last], Parts.of(record.messages[last])


def fields_by_row(file: SourceFile, code: str | None, rows: set[int]) -> dict[int, dict[str, Any]]:
    read = enumerate(islice(read_rows(file.path, file.source, lambda _: None), max(rows)), 1)
    return {
        row: json.loads(row_as_json(_value(raw, file.source.format, code)))
        for row, (_, raw) in read
        if row in rows
    }


def _value(raw: Any, format_name: str | None, code: str | None) -> Any:
    return formatted(format_name, code, row_value(raw)) if format_name else row_value(raw)


def _with_choices(row: Any, columns: Columns | None, entry: Evaluation) -> choices.Question:
    """The `columns` of a training source serve only where the usual names do not."""
    if entry.source and not entry.source.columns:
        with suppress(BadRow):
            return choices.multiple_choice(row, None, entry.choices)
    return choices.multiple_choice(row, columns, entry.choices)


def for_choices(
    file: SourceFile,
    code: str | None,
    entry: Evaluation,
    tokenizer: Any,
    context: int,
    seeing: ImageChoices | None,
) -> Iterator[Question]:
    """Tokens are split between question and choice as lm-evaluation-harness splits them."""
    row, source, read, images = 0, file.source, {}, dict[int, RowImages]()
    try:
        for row, (_, raw) in enumerate(read_rows(file.path, source, lambda _: None), 1):
            if value := _value(raw, source.format, code):
                if seeing and (found := RowImages.of(value, source.columns)).sources:
                    value, images[row] = found.row, found
                read[row] = _with_choices(value, source.columns, entry)
        right = choices.right_choices(read, numbers_are_places=(source.format or "").lower() in FORMATS)
        for row, question in read.items():
            if seeing and row in images:
                text = (entry.prompt or "{question}").replace("{question}", question.text)
                asked = seeing.question(images[row], text, question.choices, context)
                about = {"row": row, "choices": question.choices, "reference": right[row]}
                yield about | {"identity": hash_value([question[:2], asked["images"]])} | asked
                continue
            prompt = (entry.prompt or "Question: {question}\nAnswer:").replace("{question}", question.text)
            start, segments = tokenizer.encode(prompt.rstrip()), []
            for choice in question.choices:
                ending = tokenizer.encode(f"{prompt} {choice}")[len(start) :]
                if not 0 < len(ending) < context:
                    raise BadRow("has a choice that is longer than the model's context, or has no token")
                ids, mask = start + ending, [0] * len(start) + [1] * len(ending)
                segments.append([ids[-context:], mask[-context:]])
            shown = {"row": row, "prompt": prompt, "choices": question.choices, "reference": right[row]}
            yield shown | {"identity": hash_value(question[:2]), "asks": {"segments": segments}}
    except choices.UnclearAnswer as fault:
        raise UserError(f"{file.name}, row {fault.row}: {fault}.") from None
    except BadRow as fault:
        raise UserError(f"{file.name}, row {row}: {fault}.") from None
    except BadFile as fault:
        raise UserError(f"{file.name}: {fault}.") from None
