"""Copies a corpus's images into its folder as its rows are read, so that training needs no source file."""

import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from lm_assets.data.images.packs import PICTURES, write_pack
from lm_assets.data.images.reading import ImageReader
from lm_assets.data.images.rows import ImageSource
from lm_assets.data.records.record import ImageInfo

_LOOSE = "loose_images"


@dataclass
class ImageCollector:
    """Each chunk of rows has one, in any process. The bytes wait on disk until `pack_images`."""

    reader: ImageReader
    corpus: Path
    _known: dict[ImageSource, ImageInfo] = field(default_factory=dict)

    def load(self, source: ImageSource) -> ImageInfo:
        if source not in self._known:
            self._known[source] = self.reader.load(source, self._keep)
        return self._known[source]

    def _keep(self, sha256: str, content: bytes) -> None:
        (folder := self.corpus / _LOOSE).mkdir(exist_ok=True)
        (draft := folder / f".{uuid.uuid4().hex}").write_bytes(content)
        draft.replace(folder / sha256)


def pack_images(corpus: Path) -> int:
    """Moves the collected images into one file, and returns their number."""
    folder = corpus / _LOOSE

    def take(name: str) -> bytes:
        content = (folder / name).read_bytes()
        (folder / name).unlink()
        return content

    write_pack(corpus / PICTURES, names := sorted(path.name for path in folder.glob("[!.]*")), take)
    shutil.rmtree(folder, ignore_errors=True)
    return len(names)
