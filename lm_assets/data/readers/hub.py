"""Datasets on the Hub. Each answer from the Hub is pinned in the store, so later builds need no network."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hf

from lm_assets.data.readers import splits
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.hub_lock import read_lock, reference_to
from lm_assets.store.store import Store

_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)@(?P<commit>[0-9a-f]{40})(/(?P<glob>.*))?")


class Unreachable(UserError):
    """The Hub gave no answer, or refused."""


@dataclass(frozen=True)
class HubFile:
    """A dataset's file. It is downloaded only when read, since the store may have its records already."""

    repo: str
    commit: str
    name: str
    size: int
    version: str
    """Its SHA-256."""

    @property
    def url(self) -> str:
        return f"hf://datasets/{self.repo}@{self.commit}/{self.name}"

    def sha256(self) -> str:
        return self.version

    @contextmanager
    def downloaded(self, scratch: Path) -> Iterator[Path]:
        path = _download(self.repo, self.commit, self.name)
        yield path if hash_file(path) == self.version else _download(self.repo, self.commit, self.name, True)


@dataclass
class HubDataset:
    store: Store
    repo: str
    commit: str

    @classmethod
    def at(cls, store: Store, repo: str, revision: str | None) -> "HubDataset":
        """At the commit in `lm_assets.lock`, or else at the one that the revision had when first used."""

        def fetch() -> str | None:
            with _explained(repo, revision):
                return hf.dataset_info(repo, revision=revision).sha

        locked = read_lock(store.project).get(reference := reference_to("datasets", repo, revision))
        return cls(store, repo, locked or _pinned(store, f"dataset {reference[1]}", fetch))

    @cached_property
    def tree(self) -> dict[str, list[Any]]:
        """Each file's size, and its SHA-256 where the Hub gives that."""

        def fetch() -> list[list[Any]]:
            with _explained(self.repo, self.commit):
                tree = hf.list_repo_tree(self.repo, recursive=True, revision=self.commit, repo_type="dataset")
                return [[f.path, f.size, f.lfs and f.lfs.sha256] for f in tree if isinstance(f, hf.RepoFile)]

        return {
            name: rest for name, *rest in sorted(self._pinned("files", fetch), key=lambda f: f[0].split("/"))
        }

    def layout(self, config: str | None) -> splits.Layout:
        return self._pinned(
            f"config {config or ''}", lambda: splits.hub_layout(self.repo, self.commit, config)
        )

    def read(self, name: str) -> bytes:
        """The content of a small metadata file, such as the dataset card."""
        text = self._pinned(name, lambda: _download(self.repo, self.commit, name).read_text("latin-1"))
        return text.encode("latin-1")

    def files(self, names: list[str]) -> list[HubFile]:
        def digest(name: str) -> str:
            # A gated dataset shows stars in place of its hashes.
            known = self.tree[name][1] or ""
            return known if known.isalnum() else hash_file(_download(self.repo, self.commit, name))

        digests = self._pinned(f"hashes {hash_value(names)}", lambda: list(map(digest, names)))
        return [
            HubFile(self.repo, self.commit, name, self.tree[name][0], sha256)
            for name, sha256 in zip(names, digests, strict=True)
        ]

    def _pinned(self, subject: str, fetch: Callable[[], Any]) -> Any:
        return _pinned(self.store, f"dataset {self.repo}@{self.commit}: {subject}", fetch)


def parse_address(address: str) -> tuple[str, str, str]:
    """Splits an hf:// address into its repository, commit and glob."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise UserError(
            f"`{address}` is not pinned: write `{{dataset: OWNER/NAME}}`, or "
            "hf://datasets/OWNER/NAME@COMMIT/GLOB with the 40-digit commit from the dataset's history page."
        )
    return match["repo"], match["commit"], (match["glob"] or "").rstrip("/")


def snapshot(repo: str, commit: str, pattern: str) -> Path:
    """Downloads the files that match, and returns the cache folder, which may hold others too."""
    patterns = [pattern, f"{pattern}/*", pattern.replace("**/", "")]
    with _explained(repo, commit):
        return Path(hf.snapshot_download(repo, repo_type="dataset", revision=commit, allow_patterns=patterns))


def _pinned(store: Store, name: str, fetch: Callable[[], Any]) -> Any:
    if pin := store.pin(name):
        return pin["value"]
    store.set_pin(name, pin := {"value": fetch()})
    return (store.pin(name) or pin)["value"]  # If two processes pin at once, the first wins.


def _download(repo: str, commit: str, name: str, again: bool = False) -> Path:
    with _explained(repo, commit):
        return Path(
            hf.hf_hub_download(repo, name, repo_type="dataset", revision=commit, force_download=again)
        )


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    with IMPORT_LOCK:
        from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
        return
    except GatedRepoError:
        advice = (
            f"is gated; accept its terms at https://huggingface.co/datasets/{repo}, then run `hf auth login`"
        )
    except RevisionNotFoundError:
        advice = f"has no revision `{revision}`; name a branch, tag or commit from its history page"
    except Exception as error:
        advice = (
            f"is no folder here, and cannot be downloaded ({first_line(error)}); check the name and "
            "the network, and for a private dataset run `hf auth login`"
        )
    raise Unreachable(f"The dataset {repo} {advice}.")
