"""Turns a recipe's paths, folders, globs and datasets into a list of files."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from lm_assets.data.readers.file_types import DOCUMENTS, file_kind
from lm_assets.data.readers.finding import ResolvedSource, find, listing_notices
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.split_choice import TRAINING
from lm_assets.data.readers.splits import named_held_out
from lm_assets.errors import UserError
from lm_assets.recipe.rules.data import scores_training_rows
from lm_assets.recipe.schema import Data, Recipe, Source

Entries = list[tuple[str, ResolvedSource]]
"""Each source's files, with the recipe key that lists the source."""


@dataclass
class EvaluationFiles:
    """The files whose rows are scored, and must not be trained on."""

    files: list[SourceFile] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Why an evaluation's files were not found. That stops the evaluation, and not training."""

    @classmethod
    def of(cls, project: Path, recipe: Recipe) -> "EvaluationFiles":
        found = cls()
        for entry in recipe.evaluation:
            if entry.source and not scores_training_rows(recipe, entry):
                try:
                    found.files += files_of(project, entry.source, "evaluation")
                except UserError as fault:
                    found.faults.append(str(fault))
        found.files = list(dict.fromkeys(found.files))
        return found


def find_sources(project: Path, data: Data, scored: Iterable[SourceFile] = ()) -> Entries:
    """A folder or a glob in `data.sources` leaves out the files in `scored`."""
    keyed = ((key.rpartition(".")[0], source) for key, source in data.listed.items())
    entries = [(key, find(project, _with_format(source, data), key)) for key, source in keyed]
    if not (identities := {file.identity for file in scored}):
        return entries
    entries = [(key, _without(found, identities) if key == TRAINING else found) for key, found in entries]
    if not any(found.files for key, found in entries if key == TRAINING):
        raise UserError(
            "data.sources: each of its files is also an evaluation's, so none is left to train on. To score "
            "the training rows on purpose, write the evaluation's source just as `data.sources` lists it."
        )
    return entries


def _without(found: ResolvedSource, identities: set[tuple[str | None, ...]]) -> ResolvedSource:
    scored = {file.name for file in found.files if file.identity in identities}
    names = (name for name in found.listing.kept if found.shown(name) in scored)
    found.listing.leave_out(names, "an evaluation scores it")
    return replace(found, files=[file for file in found.files if file.name not in scored])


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
        if (
            key == TRAINING
            and len(resolved.listing.names) > 1
            and not any(file.source.dataset for file in resolved.files[:1])
        ):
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
