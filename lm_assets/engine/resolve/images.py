"""Which of a recipe's files have images, and what those images are now."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lm_assets.data.images.reading import HubFolder, ImageReader, LocalFolder, StoredFolder, folder_of
from lm_assets.data.images.scanning import image_names, may_hold_images
from lm_assets.data.readers.file_types import is_picture
from lm_assets.data.readers.objects import matching_objects
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.formats import format_code
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Recipe, Source
from lm_assets.store.hashing import file_stamp, hash_value
from lm_assets.store.store import Store

_ROWS_SAMPLED = 1_000
"""How far a file is searched where searching all of it would take too long."""


@dataclass(frozen=True)
class FileImages:
    """The images of one source file, as they were when they were hashed."""

    reader: ImageReader
    digest: str
    """Identifies those that the file names. Those that it holds are in its own hash."""
    hashes: dict[str, str | None] = field(default_factory=dict)
    """Of those on this machine, by the rows' names for them. None for one that is missing."""
    stamp: str = ""
    size: int = 0

    def check_unchanged(self, name: str) -> None:
        folder = self.reader.folder
        if isinstance(folder, LocalFolder) and _stamps(folder, list(self.hashes))[0] != self.stamp:
            raise UserError(f"{name}: one of its images changed while it was being read; run again.")


class ImageFinder:
    """For a recipe whose model can see. What it learns of a file is remembered until the file changes."""

    def __init__(self, store: Store, recipe: Recipe, sources: list[SourceFile]) -> None:
        self._store, self._recipe = store, recipe
        self._first_files = {file.source: file for file in reversed(sources)}
        self._found: dict[tuple[SourceFile, int | None], FileImages | None] = {}
        self._remote: dict[Source, bool] = {}

    def find(self, file: SourceFile, in_full: bool = False) -> FileImages | None:
        """None for a file with no image in the rows that are read. `in_full` disregards `data.limit`."""
        limit = self._recipe.data.limit if file.split == "train" and not in_full else None
        if (file, limit) not in self._found:
            self._found[file, limit] = self._find(file, limit)
        return self._found[file, limit]

    def _find(self, file: SourceFile, limit: int | None) -> FileImages | None:
        snapshot, folder, section = Snapshot.take(self._store, file), folder_of(file), self._recipe.images
        if not may_hold_images(file, snapshot.format_code):
            return None
        reader = ImageReader(folder, section.fetch_from if section else ())
        has_column = bool(file.source.columns and file.source.columns.image)
        if not isinstance(folder, LocalFolder):
            wanted = (
                section or has_column or self._remote_has_images(self._first_files.get(file.source, file))
            )
            return FileImages(reader, _version(folder)) if wanted else None
        key = f"images://{hash_value([str(file.path), self._how_read(snapshot), limit])}"
        scan = partial(image_names, file, snapshot.format_code, limit)
        names = self._store.file_hashes.of_object(key, snapshot.digest, scan)
        if names is None and not has_column:
            return None
        stamp, size = _stamps(folder, names or [])
        hashes = {name: self._hash_of(folder.locate(name)) for name in names or ()}
        return FileImages(reader, hash_value(hashes), hashes, stamp, size)

    def _hash_of(self, path: Path) -> str | None:
        with suppress(OSError):  # Reading the row reports it.
            return self._store.file_hashes.of(path) if os.path.isfile(path) else None
        return None

    def _remote_has_images(self, first: SourceFile) -> bool:
        """A source in storage or on the Hub goes by its first file's start, so that no other is fetched."""
        if (source := first.source) not in self._remote:
            snapshot = Snapshot.take(self._store, first)
            key = f"image_scans/{hash_value([snapshot.digest, self._how_read(snapshot)])}"
            if not (note := self._store.note(key)):
                with suppress(UserError), TemporaryDirectory() as scratch:  # The store may have its records.
                    with snapshot.opened(Path(scratch)) as file:
                        names = image_names(file, snapshot.format_code, _ROWS_SAMPLED)
                    self._store.set_note(key, note := {"has_images": names is not None})
            self._remote[source] = bool(note and note["has_images"])
        return self._remote[source]

    @staticmethod
    def _how_read(snapshot: Snapshot) -> list[object]:
        source = snapshot.file.source
        return [
            source.columns and asdict(source.columns),
            source.format,
            snapshot.format_code,
            source.encoding,
            source.sheet,
        ]


def starts_with_images(project: Path, sources: list[SourceFile]) -> bool:
    """Whether the first rows of any source's first file have an image. It is quick, and hashes nothing."""
    for source, file in {file.source: file for file in reversed(sources)}.items():
        code = format_code(project, source.format) if source.format else None
        if may_hold_images(file, code) and image_names(file, code, _ROWS_SAMPLED) is not None:
            return True
    return False


def _version(folder: StoredFolder | HubFolder) -> str:
    """Changes whenever any picture does that a row of a file in this folder could name."""
    if isinstance(folder, HubFolder):
        return hash_value([folder.commit, folder.folder])
    objects = matching_objects(folder.url)[1]
    return hash_value({name: stored.version for name, stored in objects.items() if is_picture(name)})


def _stamps(folder: LocalFolder, names: list[str]) -> tuple[str, int]:
    """A hash of the files' stamps, and their total size."""
    stamps = [file_stamp(path) for path in map(folder.locate, names) if os.path.isfile(path)]
    return hash_value(stamps), sum(stamp[0] for stamp in stamps)
