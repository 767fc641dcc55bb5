"""Fetched examples, in one file of bounded size that a machine's processes share.

The file has a count of the bytes ever written, a hash table, and a ring in which the newest values overwrite
the oldest. Each value has a checksum, so one that was overwritten, torn or damaged is simply not found.
"""

import fcntl
import hashlib
import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_COUNT = struct.Struct("<Q")
_SLOT = struct.Struct("<QII8s")
"""The count when a value was written, its length, its checksum, and its key's hash."""
_BUCKET_SLOTS = 8
_BUCKET = _BUCKET_SLOTS * _SLOT.size
_TABLE_SHARE = 0.1


@dataclass(frozen=True)
class ExampleCache:
    """A cache of bytes by key. It is optional, so a disk that is full or read-only is no error."""

    path: Path
    size: int

    def get(self, key: str) -> bytes | None:
        name, bucket = self._hashed(key)
        with suppress(OSError), self._locked(fcntl.LOCK_SH) as file:
            for count, length, checksum, slot_name in _SLOT.iter_unpack(_read(file, _BUCKET, bucket)):
                if slot_name == name and length <= self._ring:
                    value = os.pread(file, length, self._ring_start + count % self._ring)
                    if zlib.crc32(name + value) == checksum:
                        return value
        return None

    def put(self, key: str, value: bytes) -> None:
        name, bucket = self._hashed(key)
        with suppress(OSError), self._locked(fcntl.LOCK_EX) as file:
            if os.fstat(file).st_size > self.size:  # The setting was lowered.
                os.ftruncate(file, 0)
            if len(value) > self._ring:
                return
            count = _COUNT.unpack(_read(file, _COUNT.size, 0))[0] % 2**62  # Damage may have made it anything.
            if count % self._ring + len(value) > self._ring:
                count += -count % self._ring
            slots = _SLOT.iter_unpack(_read(file, _BUCKET, bucket))
            ages = [count - then if length and then < count else math.inf for then, length, *_ in slots]
            slot = _SLOT.pack(count, len(value), zlib.crc32(name + value), name)
            os.pwrite(file, value, self._ring_start + count % self._ring)
            os.pwrite(file, slot, bucket + ages.index(max(ages)) * _SLOT.size)
            os.pwrite(file, _COUNT.pack(count + len(value)), 0)

    @property
    def _buckets(self) -> int:
        return int(self.size * _TABLE_SHARE) // _BUCKET + 1

    @property
    def _ring_start(self) -> int:
        return _COUNT.size + self._buckets * _BUCKET

    @property
    def _ring(self) -> int:
        return self.size - self._ring_start

    def _hashed(self, key: str) -> tuple[bytes, int]:
        """A key's hash, and the offset of its bucket."""
        name = hashlib.blake2b(key.encode(), digest_size=8).digest()
        return name, _COUNT.size + int.from_bytes(name) % self._buckets * _BUCKET

    @contextmanager
    def _locked(self, kind: int) -> Iterator[int]:
        """Each use opens the file anew, so the lock holds between threads too."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(file, kind)
            yield file
        finally:
            os.close(file)


def _read(file: int, size: int, start: int) -> bytes:
    return os.pread(file, size, start).ljust(size, b"\0")
