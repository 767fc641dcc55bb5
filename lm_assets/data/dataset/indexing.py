"""Writes a training set's index, and counts what went into it."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.dataset.digest import training_digest
from lm_assets.data.dataset.index import LEFT_OUT, REMOVALS, Fate
from lm_assets.data.dataset.selection import Documents, Member, decide
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.schema import Data


class IndexMetrics(TypedDict):
    digest: str
    validation_digest: str
    """A hash of the held-out rows' content, which depends on neither their order nor the tokenizer."""
    order: list[int]
    """Each member's index in the list that was given. Everything else in the index is in this order."""
    max_length: int
    train_rows: int
    validation_rows: int
    train_examples: int
    validation_examples: int
    tokens: int
    validation_tokens: int
    trained_tokens: int
    trained_share: float
    rows_truncated: int
    rows_removed: dict[str, int]
    duplicates_kept: int
    validation_overlap: int
    tokens_per_member: list[int]
    has_conversations: bool
    length_histogram: dict[str, Any]


class _SplitSize(NamedTuple):
    examples: int
    tokens_per_member: list[int]
    targets: int


def write_index(
    members: list[Member], data: Data, max_length: int, folder: Path, log: Log, left_out: int = 0
) -> IndexMetrics:
    """`left_out` counts the rows that a label kept from the shards."""
    order = sorted(range(len(members)), key=lambda place: _by_tokens(members[place]))
    documents = Documents([members[place] for place in order], max_length)
    fates = decide(documents, data, max_length, log)
    copies = _copies(documents, fates)
    fates[(fates == Fate.TRAIN) & (copies == 0)] = Fate.NOT_SAMPLED
    counts = {fate: int((fates == fate).sum()) for fate in Fate}
    if not counts[Fate.TRAIN]:
        reasons = REMOVALS | {Fate.VALIDATION: "held out by `data.validation`"}
        causes = [f"{counts[fate]:,}: {reason}" for fate, reason in reasons.items() if counts[fate]]
        causes += [f"{left_out:,}: {LEFT_OUT}"] if left_out else []
        raise UserError(f"No rows are left to train on ({'; '.join(causes) or 'the sources hold none'}).")
    np.save(folder / "starts.npy", documents.starts)
    np.save(folder / "fates.npy", fates)

    held_out, kept = fates == Fate.VALIDATION, fates <= Fate.VALIDATION
    windows = data.min_window if data.packing == "windows" else None
    train = _write_split(documents, copies, folder, "train", max_length, windows)
    # Validation text is scored a document at a time, so its loss does not depend on its neighbours.
    validation = _write_split(documents, held_out.astype(np.uint16), folder, "validation", max_length, 2)
    training_hashes = np.sort(documents.token_hashes[fates == Fate.TRAIN])
    at = training_hashes.searchsorted(documents.token_hashes[held_out]) % len(training_hashes)
    histogram, edges = np.histogram(documents.lengths[kept], bins=40)
    return {
        "digest": training_digest(folder, documents.token_hashes, documents.chat, max_length, data.attention),
        "validation_digest": hashlib.sha256(np.sort(documents.contents[held_out]).tobytes()).hexdigest()[:32],
        "order": order,
        "max_length": max_length,
        "train_rows": counts[Fate.TRAIN],
        "validation_rows": counts[Fate.VALIDATION],
        "train_examples": train.examples,
        "validation_examples": validation.examples,
        "tokens": sum(train.tokens_per_member),
        "validation_tokens": sum(validation.tokens_per_member),
        "trained_tokens": train.targets,
        "trained_share": train.targets / sum(train.tokens_per_member),
        "rows_truncated": int((documents.overlong & kept).sum()),
        "rows_removed": {fate.name.lower(): counts[fate] for fate in REMOVALS},
        "duplicates_kept": int((training_hashes[1:] == training_hashes[:-1]).sum()),
        "validation_overlap": int((training_hashes[at] == documents.token_hashes[held_out]).sum()),
        "tokens_per_member": train.tokens_per_member,
        "has_conversations": bool(documents.chat[kept].any()),
        "length_histogram": {"counts": histogram.tolist(), "edges": edges.tolist()},
    }


def _by_tokens(member: Member) -> tuple[bytes, str, float]:
    (hashes,) = read_columns(member.shard, ["token_hash"])
    return hashlib.sha256(hashes.tobytes()).digest(), member.split or "", member.weight


def _copies(documents: Documents, fates: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """How often each document is trained on. A weight of 2.5 takes all twice, and half a third time."""
    copies = np.zeros(len(fates), np.uint16)
    for member, part in documents.parts():
        # The split reads a hash's high bits, so its low bits are an independent draw.
        extra = documents.token_hashes[part].astype(np.uint32) < (member.weight % 1) * 2**32
        copies[part] = (extra + np.uint16(member.weight)) * (fates[part] == Fate.TRAIN)
    return copies


def _write_split(
    documents: Documents, copies: NDArray, folder: Path, split: str, length: int, min_window: int | None
) -> _SplitSize:
    all_pieces, streams, tokens, trained = [], [], [], 0
    for _, part in documents.parts():
        passes = range(max(int(copies[part].max(initial=0)), 1))
        chosen = np.concatenate([np.flatnonzero(copies[part] > done) for done in passes]) + part.start
        chat = documents.chat[chosen]
        unpacked, stream = (chosen, chosen[:0]) if min_window else (chosen[chat], chosen[~chat])
        pieces = _pieces(documents, unpacked, length, min_window or 2)
        all_pieces.append(pieces)
        streams.append(stream)
        sizes = np.where(
            documents.chat[pieces[:, 0]], documents.sizes[pieces[:, 0]], pieces[:, 2] - pieces[:, 1]
        )
        tokens.append(int(sizes.sum() + documents.lengths[stream].sum()))
        prompts = documents.sizes[chosen[chat]] - documents.targets[chosen[chat]]
        trained += tokens[-1] - int(prompts.sum())
    stream = np.concatenate(streams)
    edges = np.zeros(len(stream) + 1, np.int64)
    np.cumsum(documents.lengths[stream], out=edges[1:])
    for name, array in (("pieces", np.concatenate(all_pieces)), ("stream", stream), ("edges", edges)):
        np.save(folder / f"{split}_{name}.npy", array)
    return _SplitSize(sum(map(len, all_pieces)) - (-int(edges[-1]) // length), tokens, trained)


def _pieces(documents: Documents, chosen: NDArray, length: int, min_window: int) -> NDArray[np.int64]:
    """Rows of (document, start, end). A conversation gives only its first, so no answer lacks its prompt."""
    sizes = documents.lengths[chosen].astype(np.int64)
    counts = np.where(documents.chat[chosen], 1, sizes // length + (sizes % length >= min_window))
    starts = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * length
    return np.stack(
        [np.repeat(chosen, counts), starts, np.minimum(starts + length, np.repeat(sizes, counts))], 1
    )
