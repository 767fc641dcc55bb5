"""Writes a training set's index, and counts what went into it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.dataset.asked import Asked
from lm_assets.data.dataset.digest import training_digest
from lm_assets.data.dataset.index import BLOCK_LENGTH, LEFT_OUT, REMOVALS, Fate
from lm_assets.data.dataset.lengths import Lengths
from lm_assets.data.dataset.selection import Documents, Member, decide
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.schema import Data
from lm_assets.store.hashing import hash_value

_SHARED_PROMPTS = (
    " To score the training rows on purpose, give the evaluation a path that `data.sources` lists. If all "
    "rows have one prompt, set `data.split_by: row`."
)


class IndexMetrics(TypedDict):
    digest: str
    validation_digest: str
    """A hash of the held-out rows' content, which depends on neither their order nor the tokenizer."""
    order: list[int]
    """Each member's index in the list that was given. Everything else in the index is in this order."""
    max_length: int
    """No sequence is longer, even with an answer that is sampled for it."""
    train_rows: int
    validation_rows: int
    train_examples: int
    validation_examples: int
    tokens: int
    validation_tokens: int
    trained_tokens: int
    trained_share: float
    rows_truncated: int
    targets_lost: int
    """The targets that `data.max_length` cuts off, or that are in rows which it removes."""
    targets_lost_share: float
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
    members: list[Member],
    data: Data,
    lengths: Lengths,
    folder: Path,
    log: Log,
    evaluated: Iterable[Asked] = (),
) -> IndexMetrics:
    """`evaluated` has what the evaluations' rows ask, which no training row may."""
    order = sorted(range(len(members)), key=lambda place: _by_tokens(members[place]))
    documents = Documents([members[place] for place in order], lengths.conversation)
    fates = decide(documents, data, lengths, evaluated, log)
    copies = _copies(documents, fates)
    fates[(fates == Fate.TRAIN) & (copies == 0)] = Fate.NOT_SAMPLED
    counts = {fate: int((fates == fate).sum()) for fate in Fate}
    if not counts[Fate.TRAIN]:
        reasons = REMOVALS | {Fate.VALIDATION: "held out by `data.validation`"}
        causes = [f"{counts[fate]:,}: {reason}" for fate, reason in reasons.items() if counts[fate]]
        left_out = sum(member.rows_left_out for member in members)
        causes += [f"{left_out:,}: {LEFT_OUT}"] if left_out else []
        advice = (
            _SHARED_PROMPTS if counts[Fate.ASKED_IN_EVALUATION] + counts[Fate.ASKED_IN_VALIDATION] else ""
        )
        raise UserError(
            f"No rows are left to train on ({'; '.join(causes) or 'the sources hold none'}).{advice}"
        )
    np.save(folder / "starts.npy", documents.starts)
    np.save(folder / "fates.npy", fates)

    held_out, kept = fates == Fate.VALIDATION, fates <= Fate.VALIDATION
    windows = data.min_window if data.packing == "windows" else None
    train = _write_split(documents, copies, folder, "train", lengths, windows)
    # Validation text is scored a document at a time, so its loss does not depend on its neighbours.
    validation = _write_split(documents, held_out.astype(np.uint16), folder, "validation", lengths, 2)
    training_hashes = np.sort(documents.token_hashes[fates == Fate.TRAIN])
    at = training_hashes.searchsorted(documents.token_hashes[held_out]) % len(training_hashes)
    histogram, edges = np.histogram(documents.lengths[kept], bins=40)
    digest = training_digest(folder, documents.token_hashes, documents.chat, lengths.block, data.attention)
    max_length = lengths.needed(int(documents.lengths[kept & documents.chat].max(initial=0)))
    if max_length > lengths.block:
        np.save(folder / BLOCK_LENGTH, lengths.block)
        # The tokens of a prompt do not say how much room its answers have.
        digest = hash_value([digest, max_length]) if lengths.answer_room else digest
    lost, meant = _targets_lost(documents, fates) if lengths.cuts else (0, 0)
    return {
        "digest": digest,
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
        "targets_lost": lost,
        "targets_lost_share": lost / meant if lost else 0.0,
        "rows_removed": {fate.name.lower(): counts[fate] for fate in REMOVALS},
        "duplicates_kept": int((training_hashes[1:] == training_hashes[:-1]).sum()),
        "validation_overlap": int((training_hashes[at] == documents.token_hashes[held_out]).sum()),
        "tokens_per_member": train.tokens_per_member,
        "has_conversations": bool(documents.chat[kept].any()),
        "length_histogram": {"counts": histogram.tolist(), "edges": edges.tolist()},
    }


def _targets_lost(documents: Documents, fates: NDArray[np.uint8]) -> tuple[int, int]:
    """The targets that are lost to `data.max_length`, and all that there would be without it."""
    kept = fates <= Fate.VALIDATION
    removed = documents.overlong & np.isin(fates, (Fate.OVERLONG, Fate.NO_TARGET, Fate.TIE))
    lost = int(documents.targets_cut[kept | removed].sum() + documents.targets[removed].sum())
    return lost, lost + int(documents.targets[kept].sum())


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
    documents: Documents, copies: NDArray, folder: Path, split: str, lengths: Lengths, min_window: int | None
) -> _SplitSize:
    all_pieces, streams, tokens, trained = [], [], [], 0
    for _, part in documents.parts():
        passes = range(max(int(copies[part].max(initial=0)), 1))
        chosen = np.concatenate([np.flatnonzero(copies[part] > done) for done in passes]) + part.start
        chat = documents.chat[chosen]
        unpacked, stream = (chosen, chosen[:0]) if min_window else (chosen[chat], chosen[~chat])
        pieces = _pieces(documents, unpacked, lengths, min_window or 2)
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
    return _SplitSize(sum(map(len, all_pieces)) - (-int(edges[-1]) // lengths.block), tokens, trained)


def _pieces(documents: Documents, chosen: NDArray, lengths: Lengths, min_window: int) -> NDArray[np.int64]:
    """Rows of (document, start, end). A conversation gives only its first, so no answer lacks its prompt."""
    sizes = documents.lengths[chosen].astype(np.int64)
    chat, length = documents.chat[chosen], lengths.block
    counts = np.where(chat, 1, sizes // length + (sizes % length >= min_window))
    starts = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * length
    ends = starts + np.repeat(np.where(chat, lengths.conversation, length), counts)
    return np.stack([np.repeat(chosen, counts), starts, np.minimum(ends, np.repeat(sizes, counts))], 1)
