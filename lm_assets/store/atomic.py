"""Writes that are complete or absent, even after a power cut."""

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


def write_json(path: Path, value: Any, synced: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    draft.write_text(json.dumps(value, indent=2) + "\n")
    if synced:
        sync(draft)
    draft.replace(path)


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    sync(shutil.copyfile(source, draft := aside(target)))
    draft.replace(target)


def read_json(path: Path) -> Any:
    """The file's value, or None where it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def publish_folder(draft: Path, final: Path) -> None:
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    final.parent.mkdir(parents=True, exist_ok=True)
    draft.rename(final)
    sync(final.parent)


def remove_folder(path: Path) -> None:
    """It is hidden first, so that a kill leaves no half of it under its name."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path if path.name.startswith(".") else path.rename(aside(path)), ignore_errors=True)
