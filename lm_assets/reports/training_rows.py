"""The rows that a stored model was trained on, read from the store alone."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.assets.data.packed_shards import shard_corpus
from lm_assets.assets.data.training_set import in_index_order
from lm_assets.data.corpus import find_records
from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.row_ids import row_id
from lm_assets.data.images.packs import Packs
from lm_assets.data.records.prompts import plain_messages
from lm_assets.data.records.record import IMAGE_MARK, Message, Record
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.errors import UserError
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.store.result import Result
from lm_assets.store.runs import required_record
from lm_assets.store.store import Store


@dataclass(frozen=True)
class TrainingRow:
    source: str
    row: int
    id: str
    """What `data.leave_out` calls it."""
    record: Record

    @property
    def prompt(self) -> list[Message]:
        """The messages before its last reply. A text has none."""
        messages = self.record.messages or []
        return plain_messages(messages[: _last_reply(messages)])

    @property
    def text(self) -> str:
        """All that it says, for keyword search."""
        return self.record.text or "\n".join(map(_turn_text, self.record.messages or ()))

    def line(self, score: float) -> dict[str, Any]:
        """The fields that `suspects` and `why` give for it."""
        record, asked = self.record, (turn["content"] for turn in self.prompt[::-1] if turn["role"] == "user")
        line = {"source": self.source, "row": self.row, "score": round(float(score), 6), "id": self.id}
        reference = record.text if not record.messages else _reply(record.messages)
        sides = {"rejected": _reply(record.rejected)} if record.rejected else {}
        wanted = None if record.rejected and not record.chosen else reference
        question = (text := next(asked, None)) and text.replace(IMAGE_MARK, "<image>")
        images = [image["sha256"] for turn in self.prompt for image in turn.get("images", ())]
        line |= {"images": images} if images else {}
        return line | {"question": question, "reference": wanted} | sides


class TrainingRows:
    """Arrays here have an entry for each document, of which a file's row may give several."""

    def __init__(self, store: Store, model: Result) -> None:
        # The run's record follows the files through renames and edits that change no token.
        self._store, record = store, required_record(store, model.fingerprint)
        index = self._stored("training_set", record["identity"]["inputs"]["training_set"])
        listed = in_index_order(index.manifest["inputs"]["packed_shards"], index)
        self._shards = [self._stored("packed_shards", fingerprint) for fingerprint, *_ in listed]
        self._names = [name for name, _ in in_index_order(record["sources"], index)]
        paths = [shard.path for shard in self._shards]
        attention = stored_setting(index.manifest["settings"], "data.attention")
        self.examples = Examples(index.path, paths, "train", index.metrics["max_length"], attention)
        columns = zip(
            *(read_columns(path, ["row", "hash", "targets", "chat"]) for path in paths), strict=True
        )
        self._rows, self._hashes, self._targets, self._chat = map(np.concatenate, columns)
        self._files = np.repeat(np.arange(len(paths)), np.diff(self.examples.starts))
        self.documents = np.unique(self.pairs()[1])
        """The numbers of those that are trained on."""
        self._places = self._files[self.documents] * (int(self._rows.max()) + 1) + self._rows[self.documents]
        """Equal for the documents of one row."""
        self.count, self.tokens = len(np.unique(self._places)), index.metrics["tokens"]
        # An adapter that it started from may have changed the tower.
        self._features = (
            [] if "starting_adapter" in model.manifest["inputs"] else record.get("image_features", [])
        )

    def pictures(self) -> Packs:
        corpora = (shard_corpus(self._store, s.manifest) for s in self._shards if s.metrics.get("images"))
        return Packs(_required(corpus, "raw_corpus").path for corpus in corpora)

    def features(self) -> Packs:
        """Those of the pictures that are stored, and that the model's tower would give."""
        results = (self._store.find("image_features", fingerprint) for fingerprint in self._features)
        return Packs(result.path for result in results if result)

    def pairs(self) -> tuple[NDArray, NDArray]:
        """Examples, and a document of each. A packed text goes with the block that holds its middle."""
        pieces, edges = self.examples.pieces, self.examples.edges
        blocks = len(pieces) + (edges[:-1] + edges[1:]) // 2 // self.examples.block
        return np.r_[np.arange(len(pieces)), blocks], np.r_[pieces[:, 0], self.examples.stream]

    def target_counts(self) -> NDArray:
        """For each example. That of a conversation which was cut is an upper bound."""
        examples, (documents, starts, ends) = self.examples, self.examples.pieces.T
        counts = np.where(self._chat[documents], np.minimum(self._targets[documents], ends), ends - starts)
        blocks = np.minimum(examples.block, np.arange(int(examples.edges[-1]), 0, -examples.block))
        return np.r_[counts, blocks]

    def ranked(self, scores: NDArray, limit: int | None) -> tuple[NDArray, NDArray]:
        """Each row's highest-scoring document and its score, highest first. `scores` are for `documents`."""
        order = np.argsort(-scores, kind="stable")
        best = order[np.sort(np.unique(self._places[order], return_index=True)[1])][:limit]
        return self.documents[best], scores[best]

    def read(self, documents: NDArray) -> list[TrainingRow]:
        records: dict[int, Record] = {}
        for file in np.unique(self._files[documents]):
            inputs = self._shards[file].manifest["inputs"]
            asset = "teacher_answers" if "teacher_answers" in inputs else "raw_corpus"
            hashes = self._hashes[documents[self._files[documents] == file]]
            records |= find_records(self._stored(asset, inputs[asset]).path, hashes)
        columns = (column[documents].tolist() for column in (self._files, self._rows, self._hashes))
        return [
            TrainingRow(self._names[file], row, row_id(digest), records[digest])
            for file, row, digest in zip(*columns, strict=True)
        ]

    def _stored(self, asset: str, fingerprint: str) -> Result:
        return _required(self._store.find(asset, fingerprint), f"{asset} {fingerprint[:12]}")


def _required(result: Result | None, label: str) -> Result:
    if not result:
        raise UserError(
            f"The model's {label} is missing or damaged. Put its recipe and data back "
            "as they were, and run `lm-assets build`; the model is not trained again."
        )
    return result


def reply_text(content: str, calls: Iterable[dict[str, Any]]) -> str:
    """A reply as one text, with a line for each of its calls."""
    written = (f"{call['name']}({_as_json(call.get('arguments'))})" for call in calls)
    return "\n".join(filter(None, [content, *written]))


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _last_reply(messages: list[Message]) -> int:
    replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    trained = [at for at in replies if messages[at].get("weight", 1)]
    return max(trained or replies, default=len(messages))


def _reply(messages: list[Message]) -> str | None:
    return next(map(_turn_text, messages[_last_reply(messages) :]), None)


def _turn_text(turn: Message) -> str:
    return reply_text(turn["content"], (call["function"] for call in turn.get("tool_calls") or ()))
