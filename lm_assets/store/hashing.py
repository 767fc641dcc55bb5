"""Content hashes of values and files."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# A file changed this recently could change again within one tick of the file system's clock.
_SETTLED_NS = 2_000_000_000


def hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> list[int]:
    """Changes whenever the file does. The change time catches an edit that restores the file's date."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


class FileHashes:
    """Hashes files, and remembers the answer for as long as a file's stamp stands."""

    def __init__(self, known: dict[str, Any]) -> None:
        self.known = known
        self.changed = False

    def of(self, path: Path) -> str:
        stamp = file_stamp(path)
        known_stamp, digest = self.known.get(str(path), (None, ""))
        if known_stamp != stamp:
            settled = time.time_ns() - stamp[2] > _SETTLED_NS
            digest = hash_file(path)
            if settled:
                self.known[str(path)], self.changed = (stamp, digest), True
        return digest

    def of_object(self, url: str, version: str, read: Callable[[], Any]) -> Any:
        """For an object in storage, whose version changes with its content, or for a fact about a file."""
        if self.known.get(url, (None,))[0] != version:
            self.known[url], self.changed = (version, read()), True
        return self.known[url][1]

    def retain(self, wanted: Callable[[str], bool]) -> None:
        """Forgets the hash of every other path."""
        self.known = {name: known for name, known in self.known.items() if wanted(name)}
        self.changed = True
