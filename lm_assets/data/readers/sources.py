"""Turns a recipe's paths, folders, globs and datasets into a list of files."""

from dataclasses import replace
from pathlib import Path

from lm_assets.data.readers.file_types import DOCUMENTS, file_kind
from lm_assets.data.readers.finding import ResolvedSource, find, listing_notices
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.split_choice import TRAINING
from lm_assets.data.readers.splits import named_held_out
from lm_assets.recipe.schema import Data, Source

Entries = list[tuple[str, ResolvedSource]]
"""Each source's files, with the recipe key that lists the source."""


def find_sources(project: Path, data: Data) -> Entries:
    keyed = ((key.rpartition(".")[0], source) for key, source in data.listed.items())
    return [(key, find(project, _with_format(source, data), key)) for key, source in keyed]


def files_of(project: Path, source: Source, key: str) -> list[SourceFile]:
    """The files of one source. `key` is where the recipe names it."""
    return find(project, source, key).files


def _with_format(source: Source, data: Data) -> Source:
    return source if source.columns or source.format else replace(source, format=data.format)


def source_notices(entries: Entries) -> list[str]:
    """Log lines that name the files that are left out, or that are read though a user may not expect it."""
    files = source_files(entries)
    used = {file.name for file in files}
    trained = {file.name for file in files if file.split == "train"}
    lines: list[str] = []
    for key, resolved in entries:
        if key == TRAINING and len(resolved.listing.names) > 1 and not resolved.files[0].source.dataset:
            for name in resolved.listing.kept:
                held_out = named_held_out("/".join(name.split("/")[-2:]))
                if held_out and file_kind(name)[0] not in DOCUMENTS and resolved.shown(name) in trained:
                    resolved.listing.remarks.setdefault(name, "named like a held-out split, and trained on")
        lines += listing_notices(key, resolved, used)
    return list(dict.fromkeys(lines))


def notices_of(project: Path, source: Source, key: str) -> list[str]:
    """As `source_notices`, for a source outside `data`."""
    return list(listing_notices(key, find(project, source, key), set()))


def source_files(entries: Entries) -> list[SourceFile]:
    """Each file once, in source order. Of several entries that match a file, the last one wins."""
    files: dict[tuple[str | None, ...], SourceFile] = {}
    for key, resolved in entries:
        for file in resolved.files:
            identity = file.identity
            if key == "data.validation":
                file = replace(file, split="validation")
            elif key == "data.exclude":
                validates = identity in files and files[identity].split == "validation"
                file = replace(file, split="validation" if validates else None, excludes=True)
            files[identity] = file
    return list(files.values())
