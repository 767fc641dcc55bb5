"""Lists the images that a file's rows name, without reading any, so that a fingerprint can hold them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from lm_assets.data.images.reading import is_file_name
from lm_assets.data.images.rows import ImageSource, RowImages
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.file_types import DOCUMENTS, PICTURES, TEXTS, file_kind
from lm_assets.data.readers.json_rows import JsonLine, row_value
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.fields import fields_of
from lm_assets.data.records.formats import formatted

_HINTS = ("image", "img", "photo", "picture", *PICTURES)
"""A line with none of these has no image, and need not be parsed."""
_DOCUMENTS_SEEN = 1_000
"""A file that starts with this many documents is a corpus of text, which may be far too large to search."""


def may_hold_images(file: SourceFile, format_code: str | None) -> bool:
    """No built-in format gives an image."""
    has_rows = file_kind(file.path)[0] not in {*TEXTS, *DOCUMENTS}
    return has_rows and bool(format_code or not file.source.format)


def image_names(file: SourceFile, format_code: str | None, limit: int | None) -> list[str] | None:
    """The files that the first `limit` rows name. None if those rows have no image of any kind."""
    names, has_images = set[str](), False
    with suppress(BadFile):  # Reading the file reports it.
        for source in _sources(file, format_code, limit):
            has_images = True
            if isinstance(source, str) and is_file_name(source):
                names.add(source)
    return sorted(names) if has_images else None


def _sources(file: SourceFile, code: str | None, limit: int | None) -> Iterator[ImageSource]:
    source, documents = file.source, 0
    rows = islice(read_rows(file.path, source, lambda _: None), limit)
    for number, (_, raw) in enumerate(rows):
        if isinstance(raw, JsonLine) and documents < number and not (code or source.columns):
            lowered = raw.text.lower()
            if not any(hint in lowered for hint in _HINTS):
                continue
        with suppress(BadRow):
            value = formatted(source.format, code, row_value(raw)) if source.format else row_value(raw)
            found = RowImages.of(value, source.columns)
            yield from found.sources
            documents += documents == number and not found.sources and _is_document(found)
        if documents == _DOCUMENTS_SEEN:
            return


def _is_document(found: RowImages) -> bool:
    row: Any = found.row
    return (
        "text" in fields_of(tuple(row), found.columns).names
        if isinstance(row, dict)
        else isinstance(row, str)
    )
