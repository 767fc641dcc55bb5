"""Copies of results' small files, by their hash, so that an edit to one never costs a build."""

from pathlib import Path

from lm_assets.store.atomic import copy_file
from lm_assets.store.hashing import hash_file

_SMALL = (".json", ".jinja", ".txt", ".md", ".py", ".model", ".tiktoken", "")
_LARGEST = 64_000_000


class Spares:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(self, path: Path, sha256: str) -> None:
        if path.suffix in _SMALL and not (self.folder / sha256).exists() and path.stat().st_size <= _LARGEST:
            copy_file(path, self.folder / sha256)

    def find(self, sha256: str) -> Path | None:
        path = self.folder / sha256
        return path if path.is_file() and hash_file(path) == sha256 else None

    def remove_all_but(self, wanted: set[str]) -> None:
        for path in self.folder.glob("[!.]*"):
            if path.name not in wanted:
                path.unlink(missing_ok=True)
