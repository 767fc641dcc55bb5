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
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.parallel import ordered_map
from lm_assets.data.rejections import Rejections, rejection
from lm_assets.data.tokenizing import shards
from lm_assets.data.tokenizing.identity import identity
from lm_assets.data.tokenizing.marking import marked
from lm_assets.data.tokenizing.record_encoder import RecordEncoder, Tokens
from lm_assets.data.tokenizing.sides import least_length
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.importing import IMPORT_LOCK
from lm_assets.progress import Progress
from lm_assets.recipe.schema import Data


@dataclass
class _Group:
    batch: pa.RecordBatch | None = None
    rejected: list[Any] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    dropping: Counter[str] = field(default_factory=Counter)
    images: dict[str, int] = field(default_factory=dict)
    """Each image's number of placeholders."""


def pickled_tokenizer(
    folder: Path, setup: TokenizerSetup, data: Data, images: ImageSetup | None = None
) -> bytes:
    return pickle.dumps(RecordEncoder.of(load_tokenizer(folder, setup), setup, data, images))


def write_shard(
    records: Path,
    tokenizing: bytes,
    folder: Path,
    rejections: Rejections,
    progress: Progress,
    spread: bool,
    with_images: bool = False,
) -> shards.ShardMetrics:
    """Tokenizes the corpus in `records`. `tokenizing` is the result of `pickled_tokenizer`."""
    groups, counts, dropping = range(corpus.group_count(records)), Counter[str](), Counter[str]()
    images, schema = dict[str, int](), shards.WITH_MEDIA if with_images else shards.SCHEMA
    with pa.ipc.new_file(str(folder / shards.TOKENS), schema) as out:
        for group in ordered_map(partial(_tokenize, records, tokenizing), groups, spread):
            rejections.add(group.rejected)
            if group.batch is not None:
                out.write_batch(group.batch)
            counts.update(group.counts)
            dropping.update(group.dropping)
            images |= group.images
            progress.update(counts["documents"] + rejections.count)
    metrics = shards.ShardMetrics(
        documents=counts["documents"],
        fast_documents=counts["fast"],
        tokens=counts["tokens"],
        trained_tokens=counts["targets"],
        rows_rejected=rejections.count,
        rows_spelling_special_tokens=counts["spelling"],
        rows_kept_as_text=counts["as_text"],
        rows_dropping=dict(sorted(dropping.items())),
    )
    if images:
        metrics["images"], metrics["feature_tokens"] = len(images), sum(images.values())
        metrics["image_tokens"], metrics["largest_image"] = counts["image_tokens"], max(images.values())
    if counts["tokens"]:
        ids, mask = (array[:400] for array in shards.Shard(folder).sequences(0)[0])
        reference = _unpickled(tokenizing).encoder.reference
        metrics["trained_share"] = counts["targets"] / counts["tokens"]
        metrics["sample"] = marked(ids, mask, partial(reference.decode, skip_special_tokens=False))
    return metrics


@lru_cache(maxsize=2)
def _unpickled(tokenizing: bytes) -> RecordEncoder:
    with IMPORT_LOCK:  # With images, it holds one of transformers' tokenizers.
        return pickle.loads(tokenizing)


def _tokenize(records: Path, pickled: bytes, number: int) -> _Group:
    encoder, group = _unpickled(pickled), _Group()
    rows, hashes, identities, rendered = [], [], [], []
    for row, digest, record in corpus.read_group(records, number):
        try:
            rendered.append(encoder.rendered(record))
        except BadRow as fault:
            group.rejected.append(rejection(row, 0, fault, record.messages))
            continue
        rows.append(row)
        hashes.append(digest)
        identities.append(identity(record))
    if not rows:
        return group
    (tokens, slow), chats = encoder.encoded(rendered), [record.chat for record in rendered]
    breaks = {at: [*accumulate(len(ids) for ids, _ in row[:-1])] for at, row in enumerate(tokens) if row[1:]}
    sided = {at: (r.sides, least_length(r.sides, tokens[at])) for at, r in enumerate(rendered) if r.sides}
    contexts = {at: record.context for at, record in enumerate(rendered) if record.context}
    lengths, ids, mask = _concatenated(encoder, np.array(chats), tokens)
    group.batch = shards.shard_batch(
        rows, hashes, chats, lengths, ids, mask, breaks, identities, sided, contexts
    )
    if encoder.images:
        documents = [encoder.located(record, row) for record, row in zip(rendered, tokens, strict=True)]
        group.batch = shards.with_media(group.batch, documents)
        for image in (image for sequences in documents for _, media in sequences for image in media):
            group.images[image.image] = image.tokens
            group.counts.update(image_tokens=image.tokens)
    group.counts.update(documents=len(rows), tokens=len(ids), targets=int(np.count_nonzero(mask)))
    group.counts.update(fast=max(len(rows) - slow, 0), spelling=sum(r.spells_special for r in rendered))
    group.counts.update(as_text=sum(record.as_text for record in rendered))
    group.dropping.update(kind for record in rendered for kind in record.dropped)
    return group


def _concatenated(
    encoder: RecordEncoder, chats: NDArray[np.bool_], tokens: list[list[Tokens]]
) -> tuple[NDArray, NDArray, NDArray]:
    """Each row's length, and all ids and masks end to end. Each document gets its BOS and separator."""
    lengths = np.array([sum(len(ids) for ids, _ in row) for row in tokens], np.int32)
    ends, marks = np.cumsum(lengths), [*encoder.opening.values(), *encoder.closing.values()]
    places = np.stack([ends - lengths] * len(encoder.opening) + [ends] * len(encoder.closing), 1)[~chats]
    joined = np.concatenate([ids for row in tokens for ids, _ in row])
    ids = np.insert(joined, places.ravel(), np.tile(marks, len(places)))
    lengths[~chats] += len(marks)
    mask = np.ones(len(ids), bool)
    if chats.any():
        masks = [mask for row in tokens for _, mask in row if mask is not None]
        mask[np.repeat(chats, lengths)] = np.concatenate(masks)
    return lengths, ids, mask
