"""Decides each document's fate: trained on, held out, or removed for a reason."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_assets.data import corpus
from lm_assets.data.dataset import similarity, split
from lm_assets.data.dataset.asked import Asked, AskedSet
from lm_assets.data.dataset.index import Fate
from lm_assets.data.dataset.lengths import Lengths
from lm_assets.data.dataset.row_ids import record_hashes, row_id
from lm_assets.data.records.record import Record
from lm_assets.data.rejections import check_share, rejection
from lm_assets.data.tokenizing.shards import Shard, read_columns
from lm_assets.errors import UserError
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Data

_LOOKING = "Looking for held-out prompts"


@dataclass(frozen=True)
class Member:
    """One file's part in a training set."""

    name: str
    records: Path
    shard: Path
    split: str | None
    weight: float
    excludes: bool
    rows_rejected: int = 0
    rows_left_out: int = 0
    """These two count the file's rows that did not reach its shard."""


class Documents:
    """The shards' columns for every document, without its tokens. Documents are numbered across members."""

    def __init__(self, members: list[Member], max_length: int) -> None:
        self.members = members
        names = ["hash", "token_hash", "chat", "length", "longest", "targets", "prompt_hash", "content_hash"]
        names += ["least_length", "is_prompt", "question_hash"]
        columns = [read_columns(member.shard, names) for member in members]
        self.starts = np.cumsum([0, *(len(column[0]) for column in columns)])
        joined = map(np.concatenate, zip(*columns, strict=True))
        self.hashes, self.token_hashes, self.chat, self.sizes, self.lengths, self.targets, *rest = joined
        self.prompts, self.contents, self.least_lengths, self.is_prompt, self.questions = rest
        """A conversation's length is its longest sequence's. Its size counts all tokens after truncation."""
        self.overlong = self.chat & (self.lengths > max_length)
        self.targets_cut, self.splits_image = np.zeros_like(self.targets), np.zeros_like(self.overlong)
        for member, part in self.parts():
            # A first token has nothing before it to be predicted from.
            doubtful = np.flatnonzero(self.overlong[part] | (self.chat[part] & (self.targets[part] == 1)))
            if not len(doubtful):
                continue
            shard = Shard(member.shard)
            for index in doubtful.tolist():
                masks = [mask for _, mask in shard.sequences(index, end=max_length)]
                at, left = part.start + index, sum(mask.sum() for mask in masks if mask[1:].any())
                self.targets_cut[at] = (self.targets[at] - left) * self.overlong[at]
                self.targets[at], self.sizes[at] = left, sum(map(len, masks))
                images = (image for media in shard.media(index) for image in media)
                self.splits_image[at] = any(image.start < max_length < image.end for image in images)

    def parts(self) -> Iterator[tuple[Member, slice]]:
        for index, member in enumerate(self.members):
            yield member, slice(self.starts[index], self.starts[index + 1])

    def records(self, chosen: NDArray[np.bool_], label: str, log: Log) -> Iterator[tuple[int, Record]]:
        progress = Progress(log, label, len(chosen))
        for member, part in self.parts():
            if not chosen[part].any():
                continue
            (rows,), at = read_columns(member.shard, ["row"]), part.start
            for row, digest, record in corpus.read_records(member.records):
                # The corpus also holds any rows that the chat template rejected.
                if at < part.stop and row == rows[at - part.start] and digest == self.hashes[at]:
                    if chosen[at]:
                        yield at, record
                    at += 1
                    progress.update(at)


def decide(
    documents: Documents, data: Data, lengths: Lengths, evaluated: Iterable[Asked], log: Log
) -> NDArray[np.uint8]:
    """`evaluated` has what the evaluations' rows ask."""
    fates, max_length = np.zeros(len(documents.hashes), np.uint8), lengths.conversation
    for member, part in documents.parts():
        fates[part] = {"train": Fate.TRAIN, "validation": Fate.VALIDATION, None: Fate.UNUSED}[member.split]
    offered, validating = fates == Fate.TRAIN, fates == Fate.VALIDATION

    def remove(which: NDArray, fate: Fate) -> None:
        fates[which & (fates <= Fate.VALIDATION)] = fate

    remove(documents.lengths < (data.min_tokens or 0), Fate.TOO_SHORT)
    remove(documents.lengths > (data.max_tokens or np.inf), Fate.TOO_LONG)
    has_room = documents.is_prompt & (documents.lengths < max_length)
    if data.overlong == "drop":
        remove(documents.overlong, Fate.OVERLONG)
    elif not lengths.cuts:
        remove(documents.overlong | (documents.is_prompt & ~has_room), Fate.BEYOND_CONTEXT)
        allowed = 0 if data.overlong == "error" else data.allow_bad_rows
        fix = "split it, or set `data.max_length` to cut it"
        fault = f"too many for the model's context of {max_length:,}; {fix}"
        _check_too_long(documents, fates == Fate.BEYOND_CONTEXT, fault, allowed)
    elif data.overlong == "error":
        _refuse_overlong(documents, documents.overlong & (fates <= Fate.VALIDATION), max_length)
    else:
        remove(documents.splits_image, Fate.SPLITS_IMAGE)
        fault = (
            f"and `data.max_length` ({max_length:,}) would cut it within an image; raise that, lower "
            "`images.resolution`, or set `data.overlong: drop`"
        )
        _check_too_long(documents, fates == Fate.SPLITS_IMAGE, fault, data.allow_bad_rows)
    remove((documents.targets == 0) & ~has_room, Fate.NO_TARGET)
    remove(documents.least_lengths > max_length, Fate.TIE)
    if data.packing == "windows":
        remove(~documents.chat & (documents.lengths < data.min_window), Fate.TOO_SHORT)

    if data.exclude:
        evaluation = similarity.EvaluationSet(
            record for m in documents.members if m.excludes for *_, record in corpus.read_records(m.records)
        )
        for index, record in documents.records(fates == Fate.TRAIN, "Looking for overlap", log):
            if evaluation.overlaps(record):
                fates[index] = Fate.OVERLAPS_EVALUATION
    if data.deduplicate != "none":
        order = _by_precedence(fates)
        repeats = np.ones(len(order), bool)
        repeats[np.unique(documents.token_hashes[order], return_index=True)[1]] = False
        fates[order[repeats]] = Fate.DUPLICATE
    if data.deduplicate == "near" and len(order := _by_precedence(fates)):
        kept = documents.records(fates <= Fate.VALIDATION, "Looking for near duplicates", log)
        signatures = np.stack([similarity.signature(record) for _, record in kept])
        repeats = similarity.near_duplicates(signatures[np.sort(order).searchsorted(order)])
        fates[order[repeats]] = Fate.NEAR_DUPLICATE

    by_row = data.split_by == "row"
    if validating.any():
        shared = validating & np.isin(documents.questions, documents.questions[fates == Fate.TRAIN])
        validated = AskedSet(
            Asked.of(record, by_row) for _, record in documents.records(shared, _LOOKING, log)
        )
        fates[_asking(documents, fates, validated, by_row, log)] = Fate.ASKED_IN_VALIDATION
    fates[_asking(documents, fates, AskedSet(evaluated), by_row, log)] = Fate.ASKED_IN_EVALUATION

    training = fates == Fate.TRAIN
    if by_row:
        held_out = split.by_row(documents.token_hashes, training, data.validation)
    else:
        contents = documents.contents if data.deduplicate != "none" else None
        held_out = split.by_prompt(documents.prompts, offered, contents, data.validation)
    fates[training & held_out] = Fate.VALIDATION
    _leave_out(documents, fates, record_hashes(data.leave_out), log)
    return fates


def _leave_out(documents: Documents, fates: NDArray, hashes: NDArray, log: Log) -> None:
    """It follows the split, so that a model with these rows and one without are validated on the same."""
    listed = (fates == Fate.TRAIN) & np.isin(documents.hashes, hashes)
    fates[listed] = Fate.LEAVE_OUT
    if unknown := np.setdiff1d(hashes, documents.hashes[listed]).tolist():
        names = ", ".join(map(row_id, unknown[:5])) + (", ..." if unknown[5:] else "")
        log(f"data.leave_out: {len(unknown):,} of its ids name no training row, and have no effect: {names}.")


def _asking(documents: Documents, fates: NDArray, asked: AskedSet, by_row: bool, log: Log) -> list[int]:
    """The training documents that are in `asked`. Only those that open alike are read."""
    if not asked.openings:
        return []
    alike = (fates == Fate.TRAIN) & np.isin(documents.questions, np.array([*asked.openings], np.uint64))
    return [at for at, record in documents.records(alike, _LOOKING, log) if Asked.of(record, by_row) in asked]


def _check_too_long(documents: Documents, beyond: NDArray, fault: str, allowed: float) -> None:
    for member, part in documents.parts():
        if not len(indices := np.flatnonzero(beyond[part])):
            continue
        (rows,), lengths = read_columns(member.shard, ["row"]), documents.lengths[part]
        first = [
            rejection(int(rows[at]), 0, f"has {lengths[at]:,} tokens, {fault}", "") for at in indices[:3]
        ]
        total = len(rows) + member.rows_rejected + member.rows_left_out
        check_share(member.name, first, len(indices) + member.rows_rejected, total, allowed)


def _by_precedence(fates: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Document numbers with the validation files' first, so that deduplication keeps the held-out copy."""
    return np.concatenate([np.flatnonzero(fates == Fate.VALIDATION), np.flatnonzero(fates == Fate.TRAIN)])


def _refuse_overlong(documents: Documents, overlong: NDArray[np.bool_], max_length: int) -> None:
    for member, part in documents.parts():
        for index in np.flatnonzero(overlong[part]):
            raise UserError(
                f"{member.name}, row {read_columns(member.shard, ['row'])[0][index]}: has "
                f"{documents.lengths[part][index]:,} tokens, over `data.max_length` ({max_length:,}); raise "
                f"that, or set `data.overlong` to `truncate` or `drop`. {overlong.sum():,} rows are too long."
            )
