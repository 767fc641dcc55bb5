"""Source files in object storage."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lm_assets.importing import IMPORT_LOCK
from lm_assets.store.remote import Remote


@dataclass(frozen=True)
class StoredObject:
    url: str
    size: int
    version: str
    """Changes whenever the object does."""

    def sha256(self) -> str:
        return Remote(self.url).sha256("")

    def read(self) -> bytes:
        with self.downloaded(Path(tempfile.gettempdir())) as path:
            return path.read_bytes()

    @contextmanager
    def downloaded(self, scratch: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = Path(folder, self.url.rpartition("/")[2])
            Remote(self.url).download("", path)
            yield path


def matching_objects(pattern: str) -> tuple[str, dict[str, StoredObject]]:
    """Lists what an object's URL, a folder or a glob matches. Returns a folder, and the objects by name."""
    with IMPORT_LOCK:
        from fsspec.utils import glob_translate

    folder, glob = pattern.rstrip("/"), None
    listing = Remote(folder).listing() if "*" not in pattern else {}
    if not listing and (wild := re.search(r"/[^/]*[*?\[]", folder)):
        folder, glob = folder[: wild.start()], glob_translate(folder[wild.start() + 1 :])
        listing = Remote(folder).listing()
    objects = {}
    for name, entry in sorted(listing.items()):
        parts = name.split("/")
        leading = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        if glob is None or any(re.match(glob, path) for path in leading):
            version = [entry.get(key) for key in ("ETag", "etag", "generation", "mtime", "size")]
            objects[name] = StoredObject(f"{folder}/{name}".rstrip("/"), entry["size"], str(version))
    return folder, objects
