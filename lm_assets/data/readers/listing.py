"""The names in a folder, wherever it lies, and which of them are read."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.readers.file_types import DOCUMENTS, TEXTS, file_kind, is_picture
from lm_assets.data.readers.splits import CARDS
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source

# Files that describe a folder of data, and are not data.
_METADATA = re.compile(r"(readme|license|licence|source|dataset_infos?|dataset_dict)\.(md|txt|json)", re.I)
# Files that build or serve a folder of documents, and have the endings of data.
_BUILD_FILES = re.compile(
    r"(((dev|test)[-_])?requirements([-_].*)?|constraints|cmakelists|robots)\.txt"
    r"|(package|package-lock|composer|[jt]sconfig(\..*)?)\.json",
    re.I,
)


@dataclass
class Listing:
    label: str
    """What a recipe calls the folder."""
    names: list[str]
    """In order. A folder that was not entered ends in a slash."""
    read: Callable[[str], bytes]
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of those names is not read."""
    remarks: dict[str, str] = field(default_factory=dict)
    """Notices for names that are read, where the user may not expect that."""

    @property
    def kept(self) -> list[str]:
        return [name for name in self.names if name not in self.left_out]

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.left_out.setdefault(name, reason)

    def leave_out_pictures(self) -> None:
        self.leave_out(filter(is_picture, self.names), "pictures, which are read only where a row names them")

    def text(self, name: str) -> str:
        try:
            content = self.read(name)
        except OSError as error:
            raise UserError(f"{self.label}: {name} cannot be read ({error.strerror}).") from None
        lines = content.decode(json.detect_encoding(content), "replace").splitlines()
        return "".join(f"{line.rstrip()}\n" for line in lines)  # `datasets` misses a card's untidy header.

    def cards(self, folder: str) -> dict[str, str]:
        return {card: self.text(folder + card) for card in CARDS if folder + card in self.names}

    def folders_with(self, *files: str) -> list[str]:
        """The folders that hold all these files, outermost first. Each but the top one ends in a slash."""
        ends = [{n.removesuffix(file) for n in self.names if posixpath.basename(n) == file} for file in files]
        return sorted(set.intersection(*ends))

    def saved_splits(self, folder: str) -> list[str]:
        """The split names of a folder that `datasets` saved."""
        return self._saved(f"{folder}dataset_dict.json", lambda saved: saved["splits"])

    def saved_files(self, folder: str) -> list[str]:
        names = self._saved(
            f"{folder}state.json", lambda state: [e["filename"] for e in state["_data_files"]]
        )
        if missing := {folder + name for name in names} - set(self.names):
            raise UserError(f"{self.label}: {min(missing)} is missing; save the dataset again.")
        return [folder + name for name in names]

    def _saved(self, name: str, names_in: Callable[[Any], Any]) -> list[str]:
        try:
            return list(map(str, names_in(json.loads(self.text(name)))))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.label}: {name} is not as `datasets` writes it; save it again.") from None


def without_hidden_folders(names: Iterable[str]) -> list[str]:
    """Replaces the objects in each hidden folder by that folder's name, as `folders.entries` does."""
    matches = (re.match(r"(.*?/)??(\.|__)[^/]*/|.*", name, re.S) for name in names)
    return list(dict.fromkeys(match[0] for match in matches if match))


def keep_data(listing: Listing, source: Source) -> None:
    """Leaves out each file whose name shows that it is not data."""
    files = {name: posixpath.basename(name) for name in listing.names}
    listing.leave_out((n for n in files if not files[n]), "hidden, or a link to a folder already met")
    listing.leave_out((n for n in files if files[n].startswith((".", "~$"))), "hidden")
    for folder in listing.folders_with("state.json", "dataset_info.json"):
        # It may also hold cache files, which are not part of the dataset.
        others = {name for name in files if name.startswith(folder)} - set(listing.saved_files(folder))
        listing.leave_out(others, "not among the rows that `datasets` saved")
    listing.leave_out((n for n in files if _METADATA.fullmatch(files[n])), "paperwork")
    listing.leave_out_pictures()
    kinds = {name: file_kind(name)[0] for name in listing.kept}
    listing.leave_out((name for name in kinds if not kinds[name]), "not a type that is read")

    if not (documents := [name for name in kinds if kinds[name] in DOCUMENTS]):
        return
    build_files = [name for name in kinds if _BUILD_FILES.fullmatch(files[name])]
    other_kinds = {kinds[name] for name in kinds.keys() - {*documents, *build_files}} - {None}
    if other_kinds <= TEXTS if source.documents is None else source.documents:
        listing.leave_out(build_files, "paperwork")
        if other_kinds and source.documents is not True:
            listing.remarks |= dict.fromkeys(documents, "documents, which `documents: false` would skip")
    else:
        listing.leave_out(documents, "documents, which `documents: true` would read")
