"""Reads back what a recipe trains on, and what it leaves out."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from lm_assets.assets.data.training_set import FileNodes, document_fates
from lm_assets.data.dataset.index import REMOVALS, Fate
from lm_assets.data.images.packs import Packs
from lm_assets.data.rejections import REJECTED
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.engine.builder import Builder
from lm_assets.engine.graph import Graph
from lm_assets.progress import Log


class Inspection:
    """Builds the data stages if they are needed. Everything comes in source order."""

    def __init__(self, graph: Graph, log: Log) -> None:
        builder = Builder(graph.store, log)
        self.index = builder.result(graph.node("training_set"))
        self.graph, self.results = graph, builder.results
        self._pictures: dict[str, tuple[dict[str | None, str], Packs]] = {}

    def examples(self) -> Iterator[dict[str, Any]]:
        """One for each sequence of a row."""
        for entry, shard, fates in self._files():
            rows, chats = shard.column("row"), shard.column("chat")
            result_of = self.results.__getitem__
            redacted = {row["row"]: {"redacted": row["kinds"]} for row in entry.redactions(result_of)}
            personal = {row["row"]: {"personal_data": row["kinds"]} for row in entry.personal_data(result_of)}
            for index in np.flatnonzero(fates <= Fate.VALIDATION).tolist():
                end = self.index.metrics["max_length"] if chats[index] else None
                for ids, mask, side, media in shard.sequences_with_media(index, end=end):
                    images = [{"sha256": m.image, "start": m.start, "end": m.end} for m in media]
                    yield (
                        {
                            "source": entry.file.name,
                            "row": int(rows[index]),
                            "split": Fate(fates[index]).name.lower(),
                            "input_ids": ids.tolist(),
                            "loss_mask": mask.astype(int).tolist(),
                        }
                        | ({"side": side.name.lower()} if side else {})
                        | ({"images": images} if images else {})
                        | redacted.get(rows[index], {})
                        | personal.get(rows[index], {})
                    )

    def picture(self, source: str, sha256: str) -> tuple[str | None, bytes]:
        """An example's image: its file's name, if its rows name one on this machine, and its bytes."""
        if source not in self._pictures:
            entry = next(entry for entry, *_ in self._files() if entry.file.name == source)
            found = self.graph.resolved.images_in(entry.file)
            names = {digest: name for name, digest in found.hashes.items()} if found else {}
            self._pictures[source] = names, Packs([self.results[entry.read].path])
        names, pictures = self._pictures[source]
        return names.get(sha256), pictures[sha256]

    def redacted(self) -> Iterator[dict[str, Any]]:
        """The rows in which a credential or personal data was replaced."""
        for entry, *_ in self._files():
            yield from entry.redactions(self.results.__getitem__) if entry.file.split else ()

    def personal_data(self) -> Iterator[dict[str, Any]]:
        """The rows that hold personal data which `data.redact` does not mask."""
        for entry, *_ in self._files():
            yield from entry.personal_data(self.results.__getitem__) if entry.file.split else ()

    def removed(self) -> Iterator[dict[str, Any]]:
        for entry, shard, fates in self._files():
            rows = shard.column("row")
            lost = [(int(rows[i]), REMOVALS[Fate(fates[i])]) for i in np.flatnonzero(fates > Fate.UNUSED)]
            for node in (entry.corpus, entry.shard):
                with (self.results[node].path / REJECTED).open() as lines:
                    lost += [(bad["row"], bad["reason"]) for bad in map(json.loads, lines)]
            yield from ({"source": entry.file.name, "row": row, "reason": why} for row, why in sorted(lost))

    def _files(self) -> Iterator[tuple[FileNodes, Shard, np.ndarray]]:
        by_file = {entry.file: (entry, fates) for entry, fates in document_fates(self.graph, self.index)}
        for entry, fates in map(by_file.__getitem__, self.graph.resolved.sources):
            yield entry, Shard(self.results[entry.shard].path), fates
