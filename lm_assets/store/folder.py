"""One interface to a run's files, whether they lie on this machine or in object storage."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

from lm_assets.store.atomic import publish_folder, read_json, write_json
from lm_assets.store.fenced_folder import INDEX, FencedFolder, Opened, remove_all_but


class Folder(Protocol):
    """Holds JSON files, and subfolders of any files. Each appears complete or not at all.

    A subfolder is written as a draft, which is a hidden folder under `path`, and published with an index.
    """

    path: Path

    def names(self) -> list[str]:
        """The JSON files."""

    def read_json(self, name: str) -> Any:
        """None where the file is missing or damaged."""

    def write_json(self, name: str, value: Any) -> None: ...

    def remove(self, names: Iterable[str]) -> None: ...

    def check_lease(self) -> None:
        """Raises `LeaseLost` if another machine has taken over the run."""

    def stage(self, subfolder: str, file: Path) -> None:
        """Takes a finished file of a subfolder's draft. Several processes may each stage some."""

    def publish(self, subfolder: str, draft: Path, index: Any, file_count: int) -> None:
        """Makes a subfolder visible, once all of its `file_count` files are staged."""

    def subfolders(self) -> list[str]: ...

    def open(self, subfolder: str) -> AbstractContextManager[Opened]:
        """Gives its index, and a function from a file's name to a path that lasts until the context ends."""

    def retain(self, choose: Callable[[list[str]], Collection[str]]) -> None:
        """Removes every draft, and every subfolder but those that `choose` picks from the list."""


def open_folder(path: Path, url: str | None, name: str = "") -> Folder:
    """The folder `name` under `url` in object storage, or under `path` if there is no `url`."""
    return FencedFolder(path / name, url, name) if url else LocalFolder(path / name)


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("[!.]*.json"))

    def read_json(self, name: str) -> Any:
        return read_json(self.path / name)

    def write_json(self, name: str, value: Any) -> None:
        write_json(self.path / name, value)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def check_lease(self) -> None:
        """A local run is guarded by a file lock, which cannot be lost."""

    def stage(self, subfolder: str, file: Path) -> None:
        """The file stays in the draft, which `publish` renames."""

    def publish(self, subfolder: str, draft: Path, index: Any, file_count: int) -> None:
        write_json(draft / INDEX, index)
        shutil.rmtree(self.path / subfolder, ignore_errors=True)  # Only a damaged one is ever in the way.
        publish_folder(draft, self.path / subfolder)

    def subfolders(self) -> list[str]:
        return [path.name for path in self.path.glob("[!.]*")]

    @contextmanager
    def open(self, subfolder: str) -> Iterator[Opened]:
        yield read_json(self.path / subfolder / INDEX), (self.path / subfolder).joinpath

    def retain(self, choose: Callable[[list[str]], Collection[str]]) -> None:
        remove_all_but(self.path, choose(self.subfolders()))
