"""Decides each document's fate: trained on, held out, or removed for a reason."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_assets.data import corpus
from lm_assets.data.dataset import similarity, split
from lm_assets.data.dataset.index import Fate
from lm_assets.data.records.record import Record
from lm_assets.data.tokenizing.shards import Shard, read_columns
from lm_assets.errors import UserError
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Data


@dataclass(frozen=True)
class Member:
    """One file's part in a training set."""

    name: str
    records: Path
    shard: Path
    split: str | None
    weight: float
    excludes: bool


class Documents:
    """The shards' columns for every document, without its tokens. Documents are numbered across members."""

    def __init__(self, members: list[Member], max_length: int) -> None:
        self.members = members
        names = ["hash", "token_hash", "chat", "length", "longest", "targets", "prompt_hash", "content_hash"]
        columns = [read_columns(member.shard, [*names, "least_length", "is_prompt"]) for member in members]
        self.starts = np.cumsum([0, *(len(column[0]) for column in columns)])
        joined = map(np.concatenate, zip(*columns, strict=True))
        self.hashes, self.token_hashes, self.chat, self.sizes, self.lengths, self.targets, *rest = joined
        self.prompts, self.contents, self.least_lengths, self.is_prompt = rest
        """A conversation's length is its longest sequence's. Its size counts all tokens after truncation."""
        self.overlong = self.chat & (self.lengths > max_length)
        for member, part in self.parts():
            # A first token has nothing before it to be predicted from.
            doubtful = np.flatnonzero(self.overlong[part] | (self.chat[part] & (self.targets[part] == 1)))
            if not len(doubtful):
                continue
            shard = Shard(member.shard)
            for index in doubtful.tolist():
                masks = [mask for _, mask in shard.sequences(index, end=max_length)]
                self.targets[part.start + index] = sum(mask.sum() for mask in masks if mask[1:].any())
                self.sizes[part.start + index] = sum(map(len, masks))

    def parts(self) -> Iterator[tuple[Member, slice]]:
        for index, member in enumerate(self.members):
            yield member, slice(self.starts[index], self.starts[index + 1])

    def records(self, chosen: NDArray[np.bool_], label: str, log: Log) -> Iterator[tuple[int, Record]]:
        progress = Progress(log, label, len(chosen))
        for member, part in self.parts():
            (rows,), at = read_columns(member.shard, ["row"]), part.start
            for row, digest, record in corpus.read_records(member.records) if chosen[part].any() else ():
                # The corpus also holds any rows that the chat template rejected.
                if at < part.stop and row == rows[at - part.start] and digest == self.hashes[at]:
                    if chosen[at]:
                        yield at, record
                    at += 1
                    progress.update(at)


def decide(documents: Documents, data: Data, max_length: int, log: Log) -> NDArray[np.uint8]:
    fates = np.zeros(len(documents.hashes), np.uint8)
    for member, part in documents.parts():
        fates[part] = {"train": Fate.TRAIN, "validation": Fate.VALIDATION, None: Fate.UNUSED}[member.split]
    offered = fates == Fate.TRAIN

    def remove(which: NDArray, fate: Fate) -> None:
        fates[which & (fates <= Fate.VALIDATION)] = fate

    remove(documents.lengths < (data.min_tokens or 0), Fate.TOO_SHORT)
    remove(documents.lengths > (data.max_tokens or np.inf), Fate.TOO_LONG)
    if data.overlong == "error":
        _refuse_overlong(documents, documents.overlong & (fates <= Fate.VALIDATION), max_length)
    if data.overlong == "drop":
        remove(documents.overlong, Fate.OVERLONG)
    has_room = documents.is_prompt & (documents.lengths < max_length)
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

    training = fates == Fate.TRAIN
    if data.split_by == "row":
        held_out = split.by_row(documents.token_hashes, training, data.validation)
    else:
        contents = documents.contents if data.deduplicate != "none" else None
        held_out = split.by_prompt(documents.prompts, offered, contents, data.validation)
    fates[training & held_out] = Fate.VALIDATION
    return fates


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
