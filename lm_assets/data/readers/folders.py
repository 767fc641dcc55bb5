"""Lists folders and expands globs on this machine, following each link once."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from lm_assets.errors import UserError


def entries(
    folder: Path, seen: set[Path], hidden: tuple[str, ...] = (".", "__")
) -> Iterator[tuple[Path, bool]]:
    """Walks a folder in order. Each path comes with whether it is a folder that was skipped."""
    seen.add(real := folder.resolve())
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}).") from None
    for path in paths:
        check_link(path)
        if not path.is_dir():
            yield path, False
        elif path.name.startswith(hidden) or path.resolve() in seen or path.resolve() in real.parents:
            yield path, True
        else:
            yield from entries(path, seen, hidden)


def check_link(path: Path) -> None:
    if path.is_symlink() and not path.name.startswith(".") and not os.path.exists(path):
        raise UserError(f"{path} is a link to {path.readlink()}, which is missing; mend or remove the link.")


def matches(root: Path, pattern: str) -> list[Path]:
    """Like `glob.glob`, except that a link to a parent folder does not cause an endless loop."""
    parts = [*Path(pattern).parts, *["."] * pattern.endswith("/")]
    return sorted(set(_expand(root, parts)), key=str)


def _expand(folder: Path, parts: list[str]) -> Iterator[Path]:
    if not parts:
        yield folder
    elif parts[0] == "**":
        below = [path for path, _ in entries(folder, set(), hidden=(".",))]
        inner = {parent for path in below for parent in path.parents if folder in parent.parents}
        for start in (folder, *inner):
            yield from _expand(start, parts[1:])
            yield from () if parts[1:] else _expand(start, ["*"])
    else:
        for name in glob.glob(parts[0], root_dir=folder):
            check_link(path := folder / name)
            if not parts[1:] or path.is_dir():
                yield from _expand(path, parts[1:])
