"""Tokenizes a corpus into a shard."""

import pickle
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_assets.data import corpus
from lm_assets.data.limits import BadRow
from lm_assets.data.parallel import ordered_map
from lm_assets.data.rejections import Rejections, rejection
from lm_assets.data.tokenizing import shards
from lm_assets.data.tokenizing.identity import identity
from lm_assets.data.tokenizing.marking import marked
from lm_assets.data.tokenizing.record_encoder import RecordEncoder, Tokens
from lm_assets.data.tokenizing.sides import least_length
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.progress import Progress
from lm_assets.recipe.schema import Data


@dataclass
class _Group:
    batch: pa.RecordBatch | None = None
    rejected: list[Any] = field(default_factory=list)
    fast: int = 0
    spelling: int = 0
    dropping: Counter[str] = field(default_factory=Counter)


def pickled_tokenizer(folder: Path, setup: TokenizerSetup, data: Data) -> bytes:
    return pickle.dumps(RecordEncoder.of(load_tokenizer(folder, setup), setup, data))


def write_shard(
    records: Path, tokenizing: bytes, folder: Path, rejections: Rejections, progress: Progress, spread: bool
) -> shards.ShardMetrics:
    """`tokenizing` is pickled once by the caller, since every task carries it."""
    totals = shards.ShardMetrics(
        documents=0,
        fast_documents=0,
        tokens=0,
        trained_tokens=0,
        rows_rejected=0,
        rows_spelling_special_tokens=0,
        rows_dropping={},
    )
    groups, dropping = range(corpus.group_count(records)), Counter[str]()
    with pa.ipc.new_file(str(folder / shards.TOKENS), shards.SCHEMA) as out:
        for group in ordered_map(partial(_tokenize, records, tokenizing), groups, spread):
            rejections.add(group.rejected)
            if (batch := group.batch) is not None:
                out.write_batch(batch)
                totals["documents"] += len(batch)
                totals["tokens"] += int(batch["length"].to_numpy().sum())
                totals["trained_tokens"] += int(batch["targets"].to_numpy().sum())
                totals["fast_documents"] += group.fast
                totals["rows_spelling_special_tokens"] += group.spelling
                dropping += group.dropping
            progress.update(totals["documents"] + rejections.count)
    totals["rows_rejected"], totals["rows_dropping"] = rejections.count, dict(sorted(dropping.items()))
    if totals["tokens"]:
        ids, mask = (array[:400] for array in shards.Shard(folder).sequences(0)[0])
        reference = _unpickled(tokenizing).encoder.reference
        totals["trained_share"] = totals["trained_tokens"] / totals["tokens"]
        totals["sample"] = marked(ids, mask, partial(reference.decode, skip_special_tokens=False))
    return totals


@lru_cache(maxsize=2)
def _unpickled(tokenizing: bytes) -> RecordEncoder:
    return pickle.loads(tokenizing)


def _tokenize(records: Path, pickled: bytes, number: int) -> _Group:
    encoder, group = _unpickled(pickled), _Group()
    rows, hashes, identities, written = [], [], [], []
    for row, digest, record in corpus.read_group(records, number):
        try:
            written.append(encoder.written(record))
        except BadRow as fault:
            group.rejected.append(rejection(row, 0, fault, record.messages))
            continue
        rows.append(row)
        hashes.append(digest)
        identities.append(identity(record))
    if not rows:
        return group
    (tokens, slow), chats = encoder.encoded(written), [own.chat for own in written]
    breaks = {at: [*accumulate(len(ids) for ids, _ in own[:-1])] for at, own in enumerate(tokens) if own[1:]}
    sided = {
        at: (own.sides, least_length(own.sides, tokens[at])) for at, own in enumerate(written) if own.sides
    }
    contexts = {at: own.context for at, own in enumerate(written) if own.context}
    group.batch = shards.shard_batch(
        rows, hashes, chats, *_framed(encoder, np.array(chats), tokens), breaks, identities, sided, contexts
    )
    group.fast, group.spelling = max(len(rows) - slow, 0), sum(own.spells for own in written)
    group.dropping.update(kind for own in written for kind in own.dropped)
    return group


def _framed(
    encoder: RecordEncoder, chats: NDArray[np.bool_], tokens: list[list[Tokens]]
) -> tuple[NDArray, NDArray, NDArray]:
    """The lengths, and all ids and masks end to end, with each text between its opening and closing."""
    lengths = np.array([sum(len(ids) for ids, _ in own) for own in tokens], np.int32)
    ends, marks = np.cumsum(lengths), [*encoder.opening.values(), *encoder.closing.values()]
    places = np.stack([ends - lengths] * len(encoder.opening) + [ends] * len(encoder.closing), 1)[~chats]
    joined = np.concatenate([ids for own in tokens for ids, _ in own])
    ids = np.insert(joined, places.ravel(), np.tile(marks, len(places)))
    lengths[~chats] += len(marks)
    mask = np.ones(len(ids), bool)
    if chats.any():
        masks = [mask for own in tokens for _, mask in own if mask is not None]
        mask[np.repeat(chats, lengths)] = np.concatenate(masks)
    return lengths, ids, mask
