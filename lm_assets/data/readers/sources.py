"""Turns a recipe's paths, folders, globs and datasets into a list of files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lm_assets.data.readers.file_types import DOCUMENTS, file_kind
from lm_assets.data.readers.finding import Found, find, listing_notices
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.split_choice import (
    TRAINING,
)
from lm_assets.data.readers.splits import named_held_out
from lm_assets.recipe.schema import Data, Source


def source_files(project: Path, data: Data) -> list[SourceFile]:
    """Each file once, in source order. Of several entries that match a file, the last one holds."""
    return _merged(list(_each_source(project, data)))


def files_of(project: Path, source: Source, key: str) -> list[SourceFile]:
    """`key` is where the recipe names the source."""
    return find(project, source, key).files


def _with_format(source: Source, data: Data) -> Source:
    return source if source.columns or source.format else replace(source, format=data.format)


def source_notices(project: Path, data: Data) -> list[str]:
    """What the sources hold and is not read, or is read and may be a surprise, as lines for the log."""
    entries = list(_each_source(project, data))
    files = _merged(entries)
    used, trained = ({f.name for f in files if not only or f.split == "train"} for only in (False, True))
    lines: list[str] = []
    for key, found in entries:
        if key == TRAINING and len(found.listing.names) > 1 and not found.files[0].source.dataset:
            for name in found.listing.kept:
                held_out = (
                    named_held_out("/".join(name.split("/")[-2:])) and file_kind(name)[0] not in DOCUMENTS
                )
                if held_out and found.shown(name) in trained:
                    found.listing.remarks.setdefault(name, "named like a held-out split, and trained on")
        lines += listing_notices(key, found, used)
    return list(dict.fromkeys(lines))


def notices_of(project: Path, source: Source, key: str) -> list[str]:
    """As `source_notices`, for a source outside `data`."""
    return list(listing_notices(key, find(project, source, key), set()))


def _each_source(project: Path, data: Data) -> Iterator[tuple[str, Found]]:
    held_out = data.validation if isinstance(data.validation, tuple) else ()
    for key, sources in (
        (TRAINING, data.sources),
        ("data.validation", held_out),
        ("data.exclude", data.exclude),
    ):
        yield from ((key, find(project, _with_format(source, data), key)) for source in sources)


def _merged(entries: list[tuple[str, Found]]) -> list[SourceFile]:
    files: dict[tuple[str | None, ...], SourceFile] = {}
    for key, found in entries:
        for file in found.files:
            identity = file.identity
            if key == "data.validation":
                file = replace(file, split="validation")
            elif key == "data.exclude":
                validates = identity in files and files[identity].split == "validation"
                file = replace(file, split="validation" if validates else None, excludes=True)
            files[identity] = file
    return list(files.values())
