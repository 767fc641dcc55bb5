"""Keeps many images, or their features, in a few files. A pack is an uncompressed ZIP archive."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path

from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Damaged

PICTURES = "images.zip"
"""A corpus's images, each under the SHA-256 of its bytes."""
_PACK_BYTES, _PACK_ENTRIES, _MOST_BITS = 64_000_000, 128, 8


class Packs(Mapping[str, bytes]):
    """The entries of all the packs in some folders. Only their names are held in memory."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders, self._open = list(folders), lru_cache(maxsize=1 << _MOST_BITS)(zipfile.ZipFile)

    @cached_property
    def _paths(self) -> dict[str, Path]:
        packs = (path for folder in self._folders for path in sorted(folder.glob("*.zip")))
        return {key: path for path in packs for key in self._open(path).namelist()}

    def __getitem__(self, key: str) -> bytes:
        try:
            return self._open(self._paths[key]).read(key)
        except zipfile.BadZipFile:
            raise Damaged(f"{self._paths[key]} is damaged; run `lm-assets verify`, and build.") from None

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def write_pack(path: Path, keys: Iterable[str], content_of: Callable[[str], bytes]) -> None:
    """The file appears complete or not at all, and the same entries always give the same bytes."""
    with zipfile.ZipFile(draft := path.with_suffix(".draft"), "w") as pack:
        for key in keys:
            pack.writestr(zipfile.ZipInfo(key), content_of(key))
    draft.replace(path)


def pack_name(keys: list[str]) -> str:
    return f"{hash_value(keys)}.zip"


def divide_into_packs(keys: Iterable[str], total_bytes: int) -> dict[str, list[str]]:
    """Groups hashes by their leading bits, so that changing one image changes at most two packs."""
    ordered, groups = sorted(keys), dict[int, list[str]]()
    wanted = max(total_bytes / _PACK_BYTES, len(ordered) / _PACK_ENTRIES, 1)
    bits = min(math.ceil(math.log2(wanted)), _MOST_BITS)
    for key in ordered:
        groups.setdefault(int(key[:2], 16) >> (8 - bits), []).append(key)
    return {pack_name(group): group for group in groups.values()}
