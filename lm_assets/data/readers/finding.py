"""Finds the files that one source names: on disk, in object storage or on the Hub."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lm_assets.data.readers import folders, hub
from lm_assets.data.readers.file_types import DOCUMENTS, TEXTS, TYPES_READ, file_kind
from lm_assets.data.readers.listing import Listing, keep_data, without_hidden_folders
from lm_assets.data.readers.objects import matching_objects
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.split_choice import (
    TRAINING,
    folder_layout,
    keep_named_split,
    keep_saved_train_split,
    keep_train_split,
)
from lm_assets.data.readers.splits import UnreadableDataset, listed
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store

SAMPLES = Path(__file__).parent.parent / "samples"
_OPTIONS = {
    "records": TEXTS | DOCUMENTS,
    "sheet": {"xlsx"},
    "encoding": {"jsonl", "json", "csv", "tsv", "html", "code"} | TEXTS,
}


@dataclass(frozen=True)
class ResolvedSource:
    """The files that one source names, and the listing that they were chosen from."""

    files: list[SourceFile]
    listing: Listing
    shown: Callable[[str], str]
    """Turns a name in the listing into the name that messages show."""


def listing_notices(key: str, resolved: ResolvedSource, used: set[str]) -> Iterator[str]:
    listing, groups = resolved.listing, dict[tuple[str, str], list[str]]()
    for name in listing.names:
        if name in listing.left_out and resolved.shown(name) not in used:
            groups.setdefault(("leaves out", listing.left_out[name]), []).append(name)
        elif name in listing.remarks and name not in listing.left_out:
            groups.setdefault(("reads", listing.remarks[name]), []).append(name)
    if groups:
        parts = (f"{verb} {_printable(listed(names))} ({why})" for (verb, why), names in groups.items())
        yield f"{key}: `{listing.label}` {'; '.join(parts)}."


def find(project: Path, source: Source, key: str) -> ResolvedSource:
    written = source.path.strip()
    try:
        if source.dataset:
            resolved = _dataset(project, source, key)
        elif written.startswith("hf://"):
            resolved = _hub_address(project, source, key)
        elif "://" in written:
            resolved = _objects(project, source, key)
        elif written.startswith("bundled:"):
            resolved = _local(project, source, key, SAMPLES, "bundled:", written.removeprefix("bundled:"))
        else:
            resolved = _local(project, source, key, project, "", os.path.expanduser(written))
    except UnreadableDataset as fault:
        raise UserError(f"{key}: {fault}. To read its files as they are, name them with `path`.") from None
    except UserError as fault:
        raise UserError(f"{key}: {fault}") from None
    if not resolved.files:
        advice = f"Paths start at {project}, and the types read are {TYPES_READ}."
        if re.fullmatch(r"[\w-]+/[\w-]+", written) and not (project / written.partition("/")[0]).exists():
            advice += f" For a Hub dataset, write `{{dataset: {written}}}`."
        skipped = "".join(f"\n{line}" for line in listing_notices(key, resolved, set()))
        raise UserError(f"{key}: `{source.path}` matches no data file. {advice}{skipped}")
    kinds = {file_kind(file.path)[0] for file in resolved.files}
    asked = {option: types for option, types in _OPTIONS.items() if getattr(source, option)}
    for option, types in (asked | ({"documents": DOCUMENTS} if source.documents is True else {})).items():
        if not kinds & types:
            raise UserError(
                f"{key}: `{option}` applies only to {', '.join(sorted(types))} files, "
                f"and `{source.path}` has none; remove the key."
            )
    return resolved


def _select(project: Path, listing: Listing, source: Source, key: str, is_folder: bool) -> None:
    """Leaves out files that are not data and, in a training folder but not a glob, the held-out splits."""
    training = is_folder and key == TRAINING
    keep_saved_train_split(listing, is_folder, training)
    keep_data(listing, source)
    if training:
        keep_train_split(listing, Store(project))


def _file(path: Path, name: str, source: Source, **place: object) -> SourceFile:
    sheet = f"#{source.sheet}" if source.sheet else ""
    return SourceFile(path, _printable(name) + sheet, source, "train", **place)  # type: ignore[arg-type]


def _local(project: Path, source: Source, key: str, root: Path, prefix: str, pattern: str) -> ResolvedSource:
    if not os.path.exists(root / pattern):
        pattern = pattern.replace("\\", "/")
    folders.check_link(named := root / pattern)
    base, label = named if named.is_dir() else root, source.path.strip()
    if named.is_file():
        listing = Listing(label, [pattern], lambda name: b"")
    else:
        listing = _listed(label, base, [named] if named.is_dir() else folders.matches(root, pattern))
        _select(project, listing, source, key, is_folder=named.is_dir())
    return _on_disk(listing, source, base, root, prefix)


def _listed(label: str, base: Path, starts: list[Path]) -> Listing:
    names, seen = [], set[Path]()
    for start in starts:
        if not (start.is_dir() and start.resolve() in seen):
            for path, skipped in folders.entries(start, seen) if start.is_dir() else [(start, False)]:
                names.append(_relative_to(base, path) + "/" * skipped)
    return Listing(label, list(dict.fromkeys(names)), lambda name: (base / name).read_bytes())


def _on_disk(listing: Listing, source: Source, base: Path, root: Path, prefix: str) -> ResolvedSource:
    def shown(name: str) -> str:
        return prefix + os.path.normpath(_relative_to(root, base / name))

    files = {os.path.realpath(base / name): _file(base / name, shown(name), source) for name in listing.kept}
    return ResolvedSource(list(files.values()), listing, shown)


def _objects(project: Path, source: Source, key: str) -> ResolvedSource:
    written = source.path.strip()
    folder, objects = matching_objects(written)
    listing = Listing(written, without_hidden_folders(objects), lambda name: objects[name].read())
    if "" not in objects:
        _select(project, listing, source, key, is_folder=folder == written.rstrip("/"))
    kept = [objects[name] for name in listing.kept]
    files = [_file(Path(stored.url), stored.url, source, stored=stored) for stored in kept]
    return ResolvedSource(files, listing, lambda name: f"{folder}/{name}")


def _dataset(project: Path, source: Source, key: str) -> ResolvedSource:
    name = source.path.strip()
    folders.check_link(folder := project / os.path.expanduser(name))
    if folder.is_dir():
        if source.revision:
            raise UserError(f"`revision` applies to a Hub dataset, and `{name}` is a folder; remove the key.")
        listing = _listed(name, folder, [folder])
        layout = folder_layout(listing, "", source.config, Store(project))
        return _on_disk(listing, keep_named_split(listing, layout, source, key), folder, project, "")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or folder.exists():
        raise UserError(
            f"there is no folder {folder}; give `dataset` a folder or OWNER/NAME, and `path` a file."
        )
    dataset = hub.HubDataset.at(open_store(project), name, source.revision)
    listing = Listing(name, without_hidden_folders(dataset.tree), dataset.read)
    return _on_hub(dataset, listing, keep_named_split(listing, dataset.layout(source.config), source, key))


def _hub_address(project: Path, source: Source, key: str) -> ResolvedSource:
    repo, commit, pattern = hub.parse_address(source.path.strip())
    if not pattern:
        dataset = hub.HubDataset(open_store(project), repo, commit)
        with suppress(hub.Unreachable):  # The Hub's cache may hold all of it, from before it was pinned.
            listing = Listing(repo, without_hidden_folders(dataset.tree), dataset.read)
            _select(project, listing, source, key, is_folder=True)
            return _on_hub(dataset, listing, source)
    root = hub.snapshot(repo, commit, pattern or "**")
    resolved = _local(project, source, key, root, f"hf://datasets/{repo}/", pattern or ".")
    return replace(resolved, files=[replace(file, commit=commit) for file in resolved.files])


def _on_hub(dataset: hub.HubDataset, listing: Listing, source: Source) -> ResolvedSource:
    shown = f"hf://datasets/{dataset.repo}/".__add__
    files = [
        _file(Path(file.name), shown(file.name), source, stored=file, commit=file.commit)
        for file in dataset.files(listing.kept)
    ]
    return ResolvedSource(files, listing, shown)


def _relative_to(folder: Path, path: Path) -> str:
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _printable(name: str) -> str:
    """A name that is not UTF-8 could be neither logged nor stored."""
    return os.fsencode(name).decode(errors="backslashreplace")
