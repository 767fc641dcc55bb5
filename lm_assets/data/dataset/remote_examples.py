"""Reads examples straight from the shards in object storage, each by the byte ranges that its table gives.

An example takes a request for its entry and one for its tokens. It takes one more for an unusually long
entry, and for each gap in a block, such as a held-out document. A block's entry grows by about 5 bytes for
each further document, and a prompt's also holds the row's messages and fields.

With a cache a tenth the size of the shards, an epoch of `lm_assets_tests/test_shards_on_demand.py` fetches
1.6 to 1.8 times the bytes that it trains on, counting validation, the index and the manifests.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple, Protocol, TypeVar

from lm_assets.data.dataset.example_cache import ExampleCache
from lm_assets.data.dataset.example_table import POINTER, WORD, Entry, Layout, slot_bytes, verified
from lm_assets.data.dataset.index import Examples, Prompt, Segment
from lm_assets.store.remote import Remote
from lm_assets.store.result import Damaged

CACHE = "example_cache"
"""The name of the cache's file in a store's folder."""
_THREADS = 10  # As many as an S3 client has connections.
_ATTEMPTS = 3

Batch = TypeVar("Batch", bound=Sequence[int])


class Group(Protocol):
    """The processes that train together."""

    @property
    def process_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def all_gather(self, value: Any) -> list[Any]: ...


class StoredFile(NamedTuple):
    key: str
    manifest: str
    """The key of its result's manifest, which is removed if the file is damaged."""


@dataclass(frozen=True)
class RemoteShards:
    url: str
    tables: dict[str, tuple[StoredFile, Layout]]
    """By split."""
    shards: list[StoredFile]
    cache: ExampleCache


class RemoteExamples(Examples):
    """Examples fetched on demand. Each is cached as its entry's length, its entry and its ids."""

    def __init__(self, stored: RemoteShards, split: str, max_length: int, names: Sequence[str]) -> None:
        self.stored, self.max_length, self.names = stored, max_length, names
        self._table, self._layout = stored.tables[split]
        self._remote = Remote(stored.url)
        self._prefetched = ChainMap[int, bytes]()

    def __len__(self) -> int:
        return self._layout["examples"]

    def __getitem__(self, index: int) -> list[Segment]:
        entry, content = self._example(index)
        return entry.segments(content)

    def prompt(self, index: int) -> Prompt:
        entry, content = self._example(index)
        ids, name = entry.segments(content)[0].ids.tolist(), self.names[entry.spans[0].shard]
        messages, reference, fields = json.loads(entry.context)
        return Prompt(ids, messages, reference, fields, name, entry.row)

    def fetched(
        self, batches: Iterable[Batch], group: Group, ahead: int, neighbours: bool
    ) -> Iterator[Batch]:
        pending: deque[tuple[Batch, dict[int, Future[bytes]]]] = deque()

        def oldest() -> Batch:
            batch, my_share = pending.popleft()
            shares = group.all_gather(
                [(at, b64encode(future.result()).decode()) for at, future in my_share.items()]
            )
            # The batch before stays, since another thread may still be reading it.
            gathered = {at: b64decode(encoded) for share in shares for at, encoded in share}
            self._prefetched = ChainMap(gathered, self._prefetched.maps[0])
            return batch

        threads = ThreadPoolExecutor(_THREADS)
        try:
            for batch in batches:
                wanted = [*batch, *((at + 1) % len(self) for at in batch if neighbours)]
                # By number, so that an example falls to the same process, and its cache, every time.
                my_share = dict.fromkeys(at for at in wanted if at % group.world_size == group.process_rank)
                pending.append((batch, {at: threads.submit(self._load, at) for at in my_share}))
                if len(pending) > ahead:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _example(self, index: int) -> tuple[Entry, bytes]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        cached = self._prefetched.get(index) or self._load(index)
        end = WORD.size + WORD.unpack_from(cached)[0]
        return Entry.decode(cached[WORD.size : end]), cached[end:]

    def _load(self, index: int) -> bytes:
        if cached := self.stored.cache.get(key := f"{self._table.key}/{index}"):
            return cached
        encoded = self._checked(lambda: self._entry(index), [self._table])
        entry = Entry.decode(encoded)
        files = [self.stored.shards[span.shard] for span in entry.spans]

        def ids() -> bytes | None:
            ranges = [(self.stored.shards[span.shard].key, span.start, span.size) for span in entry.spans]
            content = b"".join(starmap(self._remote.read_range, ranges))
            return content if zlib.crc32(content) == entry.checksum else None

        self.stored.cache.put(key, cached := WORD.pack(len(encoded)) + encoded + self._checked(ids, files))
        return cached

    def _entry(self, index: int) -> bytes | None:
        def read(start: int, size: int) -> bytes | None:
            return verified(self._remote.read_range(self._table.key, start, size), index)

        width = slot_bytes(self._layout["room"])
        if not (slot := read(index * width, width)):
            return None
        (length,), content = WORD.unpack_from(slot), slot[WORD.size :]
        if length <= len(content):
            return content[:length]
        return read(POINTER.unpack_from(content)[0], WORD.size + length)

    def _checked(self, read: Callable[[], bytes | None], files: list[StoredFile]) -> bytes:
        """Retries `read` while it gives None for damaged bytes. If they stay damaged, withdraws the files."""
        for _ in range(_ATTEMPTS):
            with suppress(FileNotFoundError):
                if content := read():
                    return content
        for file in set(files):
            self._remote.remove(file.manifest)
        names = " or ".join(sorted({f"{self.stored.url}/{file.key}" for file in files}))
        raise Damaged(f"{names} is damaged. The next build replaces it.")


def read_ahead(
    examples: Examples, batches: Iterable[Batch], group: Group, ahead: int = 2, neighbours: bool = False
) -> Iterator[Batch]:
    """Yields each batch of indices once its examples have arrived, while `ahead` more are being fetched.

    Each process fetches a share and passes it to the others. So all must take the same batches, on the thread
    that makes their other collective calls. With `neighbours`, the example after each one is fetched too.
    """
    if isinstance(examples, RemoteExamples):
        return examples.fetched(batches, group, ahead, neighbours)
    return iter(batches)


def in_batches(indices: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (indices[start : start + size] for start in range(0, len(indices), size))
