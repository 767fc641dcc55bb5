"""A source file as it was when it was hashed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.formats import format_code
from lm_assets.errors import UserError
from lm_assets.store.hashing import file_stamp, hash_file
from lm_assets.store.hub_lock import is_commit, reference_to
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Snapshot:
    file: SourceFile
    digest: str
    stamp: list[int]
    format_code: str | None

    @classmethod
    def take(cls, store: Store, file: SourceFile) -> "Snapshot":
        code = format_code(store.project, file.source.format) if file.source.format else None
        if file.source.dataset and file.commit and not is_commit(revision := file.source.revision):
            store.commits_used[reference_to("datasets", file.source.path.strip(), revision)] = file.commit
        try:
            if stored := file.stored:
                digest = store.file_hashes.of_object(stored.url, stored.version, stored.sha256)
                return cls(file, digest, [stored.size], code)
            stamp = file_stamp(file.path)
            return cls(file, store.file_hashes.of(file.path), stamp, code)
        except OSError as error:
            raise UserError(f"{file.name}: cannot be read ({error.strerror}).") from None

    @contextmanager
    def opened(self, scratch: Path) -> Iterator[SourceFile]:
        """Gives a local file to read, and afterwards raises if its content is not what was hashed."""
        file = self.file
        if file.stored:
            with file.stored.downloaded(scratch) as path:
                yield replace(file, path=path)
                same = hash_file(path) == self.digest
        else:
            yield file
            same = file.path.exists() and file_stamp(file.path) == self.stamp
        if not same:
            raise UserError(f"{file.name}: changed while it was being read; run again once it is complete.")
