"""Turns a recipe's paths, folders and globs into a list of files."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lm_assets.data.readers.objects import StoredObject, matching_objects
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.schema import Data, Source

SAMPLES = Path(__file__).parent.parent / "samples"
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".txt": "text",
    ".text": "text",
    ".md": "markdown",
    ".markdown": "markdown",
}
_OPTIONS = {
    "records": {"text", "markdown"},
    "sheet": {"xlsx"},
    "encoding": {"jsonl", "json", "csv", "tsv", "text", "markdown"},
}
# Files that describe a folder of data, and are not data.
_PAPERWORK = re.compile(r"(readme|license|licence|source|dataset_infos?|dataset_dict)\.(md|txt|json)", re.I)
_HUB = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)@(?P<commit>[0-9a-f]{40})(/(?P<glob>.*))?")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str
    """What messages and `inspect` call it: the path as seen from the project folder."""
    source: Source
    split: Literal["train", "validation"] | None
    excludes: bool = False
    stored: StoredObject | None = None
    """Where it is in object storage. `path` then gives only its type."""

    @property
    def partition(self) -> str:
        """The name, with what Dagster's selection syntax reserves percent-encoded."""
        return re.sub(
            r"[,\[\]|%\x00-\x1f\x7f\udc80-\udcff]|\.(?=\.\.)|^\s|\s$",
            lambda match: "".join(f"%{byte:02X}" for byte in os.fsencode(match[0])),
            self.name,
        )


def file_kind(path: Path) -> tuple[str | None, str | None]:
    """The file's type and compression, by its name."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    return KINDS.get((Path(path.stem) if compression else path).suffix.lower()), compression


def source_files(project: Path, data: Data) -> list[SourceFile]:
    """Each file once, in source order. Of several entries that match a file, the last one holds."""
    held_out = data.validation if isinstance(data.validation, tuple) else ()
    found: dict[tuple[str, str | None], SourceFile] = {}
    for key, sources in (("sources", data.sources), ("validation", held_out), ("exclude", data.exclude)):
        for source in sources:
            if not source.columns and not source.format:
                source = replace(source, format=data.format)
            for file in files_of(project, source, f"data.{key}"):
                identity = (file.name if file.stored else os.path.realpath(file.path), source.sheet)
                if key == "validation":
                    file = replace(file, split="validation")
                elif key == "exclude":
                    validates = identity in found and found[identity].split == "validation"
                    file = replace(file, split="validation" if validates else None, excludes=True)
                found[identity] = file
    return list(found.values())


def source_notices(project: Path, data: Data) -> list[str]:
    """What the sources hold and is not read, as lines for the log."""
    notices = []
    for source in data.sources:
        if (folder := project / source.path).is_dir():
            skipped = [
                path.name for path in sorted(folder.iterdir()) if path.is_file() and not _is_data(path)
            ]
            notices += [f"`{source.path}`: skipped {', '.join(skipped)}."] if skipped else []
    return notices


def files_of(project: Path, source: Source, key: str) -> list[SourceFile]:
    """`key` is where the recipe names the source."""
    written, sheet = source.path.strip(), f"#{source.sheet}" if source.sheet else ""
    if "://" in written and not written.startswith("hf://"):
        files = [
            SourceFile(Path(stored.url), stored.url + sheet, source, "train", stored=stored)
            for stored in matching_objects(written)
            if stored.url == written or _is_data(Path(stored.url))
        ]
    else:
        files = [SourceFile(path, name + sheet, source, "train") for path, name in _matches(project, written)]
    if not files:
        raise UserError(
            f"{key}: `{source.path}` matches no data file. Paths start at {project}, "
            f"and the types read are {', '.join(KINDS)}."
        )
    kinds = {file_kind(file.path)[0] for file in files}
    for option, types in _OPTIONS.items():
        if getattr(source, option) and not kinds & types:
            raise UserError(
                f"{key}: `{option}` applies only to {', '.join(sorted(types))} files, "
                f"and `{source.path}` has none; remove the key."
            )
    return files


def _matches(project: Path, written: str) -> Iterator[tuple[Path, str]]:
    root, prefix, pattern = project, "", os.path.expanduser(written)
    if pattern.startswith("bundled:"):
        root, prefix, pattern = SAMPLES, "bundled:", pattern.removeprefix("bundled:")
    elif pattern.startswith("hf://"):
        root, prefix, pattern = _hub_dataset(pattern)
    elif not (root / pattern).exists():
        pattern = pattern.replace("\\", "/")

    named = root / pattern
    if named.is_file():
        paths = [named]
    elif named.is_dir():
        paths = list(_folder(named))
    else:
        paths = []
        for match in sorted(glob.glob(pattern, root_dir=root, recursive=True)):
            if (root / match).is_dir():
                paths += _folder(root / match)
            elif _is_data(root / match):
                paths.append(root / match)
    for path in paths:
        name = os.path.normpath(path.relative_to(root) if path.is_relative_to(root) else path)
        yield path, prefix + name


def _is_data(path: Path) -> bool:
    hidden = path.name.startswith((".", "~$"))
    return not hidden and not _PAPERWORK.fullmatch(path.name) and file_kind(path)[0] is not None


def _folder(folder: Path) -> Iterator[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        if len(splits) > 1:
            raise UserError(
                f"{folder} holds the splits {', '.join(splits)}; name one, as in `{folder.name}/{splits[0]}`."
            )
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        # A folder saved by `datasets` may also hold cache files, which are not part of the dataset.
        state = json.loads((folder / "state.json").read_bytes())
        yield from (folder / entry["filename"] for entry in state["_data_files"])
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "__")):
            yield from _folder(path)
        elif _is_data(path):
            yield path


def _hub_dataset(address: str) -> tuple[Path, str, str]:
    from huggingface_hub import snapshot_download

    match = _HUB.fullmatch(address)
    if not match:
        raise UserError(
            f"`{address}` is not pinned: write hf://datasets/OWNER/NAME@COMMIT/GLOB, "
            "with the 40-digit commit from the dataset's history page."
        )
    pattern = (match["glob"] or "**").rstrip("/")
    try:
        folder = snapshot_download(
            match["repo"],
            repo_type="dataset",
            revision=match["commit"],
            allow_patterns=[pattern, f"{pattern}/*", pattern.replace("**/", "")],
        )
    except Exception as error:
        raise UserError(
            f"`{address}` cannot be downloaded ({first_line(error)}). Check the name and the commit, "
            "and for a private dataset run `hf auth login`."
        ) from None
    return Path(folder), f"hf://datasets/{match['repo']}/", pattern
