"""How the source files of one model differ from those of another."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import pyarrow.parquet as pq

from lm_assets.data.corpus import RECORDS
from lm_assets.store.records import Record, all_builds
from lm_assets.store.result import Result
from lm_assets.store.store import Store


class DataHistory:
    """File names are in the record of builds alone, since no fingerprint holds them."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def _records(self) -> dict[object, Record]:
        history = sorted(all_builds(self.store), key=lambda record: record["time"])
        latest: dict[object, Record] = {record["fingerprint"]: record for record in history}
        return latest | {(record["recipe"], record["fingerprint"]): record for record in history}

    def training_set(self, ref: str, model: Result) -> Record:
        """The record of the latest one that was found to give the model. Empty if none was kept."""
        built = self._records.get((ref, model.fingerprint)) or self._records.get(model.fingerprint, {})
        fingerprint = (built or model.manifest)["inputs"]["training_set"]
        return self._records.get((built.get("recipe"), fingerprint)) or {}

    def changes(self, old: Record, new: Record) -> Iterator[str]:
        """Takes two training sets."""
        if "files" not in old or "files" not in new:
            return
        before, after = old["files"], new["files"]
        for name in sorted(before.keys() | after.keys()):
            if name not in before or name not in after:
                digest, others = (after[name], before) if name in after else (before[name], after)
                if digest not in others.values():  # Or else it was only renamed.
                    yield f"{name} was {'added' if name in after else 'removed'}"
            elif before[name] != after[name]:
                was, now = self._rows(old, before[name]), self._rows(new, after[name])
                counts = ""
                if was and now:
                    counts = (
                        f": of its {now.total():,} rows, {(now - was).total():,} are new or changed; "
                        f"of the earlier {was.total():,}, {(was - now).total():,} are gone or changed"
                    )
                yield f"{name} was edited{counts}"

    def _rows(self, training_set: Record, digest: str) -> Counter[int]:
        """The hashes of the records of the file with that content. Empty once they have been collected."""
        for fingerprint, *_ in training_set["inputs"]["packed_shards"]:
            shard = self.store.manifest("packed_shards", fingerprint)
            corpus = shard and self.store.find("raw_corpus", shard["inputs"].get("raw_corpus", "none"))
            if corpus and corpus.manifest["inputs"].get("file") == digest:
                return Counter(pq.read_table(corpus.path / RECORDS, columns=["hash"])["hash"].to_pylist())
        return Counter()
