"""Tokenizes a corpus into a shard."""

import pickle
from dataclasses import dataclass
from functools import lru_cache, partial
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
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.encoder import Encoder
from lm_assets.data.tokenizing.marking import marked
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, load_tokenizer, starts_with_bos
from lm_assets.errors import UserError
from lm_assets.progress import Progress
from lm_assets.recipe.schema import Data


@dataclass(frozen=True)
class ShardTokenizer:
    """All that tokenizing needs, in a form that another process loads without importing torch."""

    description: str
    template: ChatTemplate
    opening: list[int]
    closing: list[int]
    train_on: str

    @classmethod
    def of(cls, tokenizer: Any, data: Data) -> "ShardTokenizer":
        named = {"eos": tokenizer.eos_token_id, "bos": tokenizer.bos_token_id}
        separator = named.get(data.separator, tokenizer.get_vocab().get(data.separator))
        if separator is None:
            raise UserError(
                f"data.separator: the tokenizer has no token `{data.separator}`; "
                "use `eos`, or list it in `model.add_tokens`."
            )
        opening = [tokenizer.bos_token_id] if starts_with_bos(tokenizer, data.bos) else []
        description = tokenizer.backend_tokenizer.to_str()
        return cls(description, ChatTemplate.of(tokenizer), opening, [separator], data.train_on)


def pickled_tokenizer(folder: Path, setup: TokenizerSetup, data: Data) -> bytes:
    return pickle.dumps(ShardTokenizer.of(load_tokenizer(folder, setup), data))


def write_shard(
    records: Path, tokenizing: bytes, folder: Path, rejections: Rejections, progress: Progress, spread: bool
) -> shards.ShardMetrics:
    """`tokenizing` is pickled once by the caller, since every task carries it."""
    totals = shards.ShardMetrics(documents=0, fast_documents=0, tokens=0, trained_tokens=0, rows_rejected=0)
    groups = range(corpus.group_count(records))
    with pa.ipc.new_file(str(folder / shards.TOKENS), shards.SCHEMA) as out:
        for batch, rejected, fast in ordered_map(partial(_tokenize, records, tokenizing), groups, spread):
            rejections.add(rejected)
            if batch is not None:
                out.write_batch(batch)
                totals["documents"] += len(batch)
                totals["tokens"] += int(batch["length"].to_numpy().sum())
                totals["trained_tokens"] += int(batch["targets"].to_numpy().sum())
                totals["fast_documents"] += fast
            progress.update(totals["documents"] + rejections.count)
    totals["rows_rejected"] = rejections.count
    if totals["tokens"]:
        ids, mask = shards.Shard(folder).document(0, end=400)
        reference = _unpickled(tokenizing)[1].reference
        totals["trained_share"] = totals["trained_tokens"] / totals["tokens"]
        totals["sample"] = marked(ids, mask, partial(reference.decode, skip_special_tokens=False))
    return totals


@lru_cache(maxsize=2)
def _unpickled(tokenizing: bytes) -> tuple[ShardTokenizer, Encoder]:
    loaded = pickle.loads(tokenizing)
    return loaded, Encoder(loaded.description)


def _tokenize(records: Path, pickled: bytes, group: int) -> tuple[pa.RecordBatch | None, list[Any], int]:
    tokenizing, encoder = _unpickled(pickled)
    rows, hashes, chats, rejected = [], [], [], []
    texts, rendered, spans = [], [], []
    for row, digest, record in corpus.read_group(records, group):
        if record.messages:
            try:
                text, targets = tokenizing.template.with_targets(
                    record.messages, record.tools, tokenizing.train_on
                )
            except BadRow as fault:
                rejected.append(rejection(row, 0, fault, record.messages))
                continue
            rendered.append(text)
            spans.append(targets)
        else:
            texts.append(record.text or "")
        rows.append(row)
        hashes.append(digest)
        chats.append(bool(record.messages))
    if not rows:
        return None, rejected, 0

    plain, fast_texts = encoder.ids(texts)
    conversations, fast_chats = encoder.masked(rendered, spans) if rendered else ([], 0)
    kinds = {False: iter(plain), True: (ids for ids, _ in conversations)}
    documents, masks = [next(kinds[chat]) for chat in chats], [mask for _, mask in conversations]
    framed = _framed(tokenizing, np.array(chats), documents, masks)
    return shards.shard_batch(rows, hashes, chats, *framed), rejected, fast_texts + fast_chats


def _framed(
    tokenizing: ShardTokenizer, chats: NDArray[np.bool_], documents: list[NDArray], chat_masks: list[NDArray]
) -> tuple[NDArray, NDArray, NDArray]:
    """The lengths, and all ids and masks end to end, with each text between its opening and closing."""
    lengths = np.array([len(ids) for ids in documents], np.int32)
    ends, marks = np.cumsum(lengths), tokenizing.opening + tokenizing.closing
    places = np.stack([ends - lengths] * len(tokenizing.opening) + [ends] * len(tokenizing.closing), 1)[
        ~chats
    ]
    ids = np.insert(np.concatenate(documents), places.ravel(), np.tile(marks, len(places)))
    lengths[~chats] += len(marks)
    mask = np.ones(len(ids), bool)
    if chat_masks:
        mask[np.repeat(chats, lengths)] = np.concatenate(chat_masks)
    return lengths, ids, mask
