"""Reads an image from where its row says, if the row may name that place."""

import base64
import os
import posixpath
import re
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from lm_assets.data import limits
from lm_assets.data.images.decoding import describe_image
from lm_assets.data.images.rows import ImageSource
from lm_assets.data.limits import BadRow
from lm_assets.data.readers.hub import HubFile
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.record import ImageInfo
from lm_assets.errors import first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.recipe.urls import without_query
from lm_assets.store.remote import Remote

_TIMEOUT_SECONDS = 30
_MOST = limits.IMAGE_BYTES + 1


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def locate(self, name: str) -> Path:
        name = unquote(urlsplit(name).path) if name.startswith("file://") else os.path.expanduser(name)
        return self.path / (name if os.path.exists(self.path / name) else name.replace("\\", "/"))

    def read(self, name: str) -> bytes:
        if not os.path.isfile(path := self.locate(name)):
            raise BadRow(
                "is missing", "add it, or mend its name, which starts at the folder of the row's file"
            )
        with path.open("rb") as file:
            return file.read(_MOST)


@dataclass(frozen=True)
class StoredFolder:
    url: str

    def read(self, name: str) -> bytes:
        return Remote(self.url).read_range(_inside("", name, "its file's folder"), 0, _MOST)


@dataclass(frozen=True)
class HubFolder:
    repo: str
    commit: str
    folder: str

    def read(self, name: str) -> bytes:
        with IMPORT_LOCK:
            from huggingface_hub import hf_hub_download

        inside = _inside(self.folder, name, "its dataset")
        try:
            path = Path(hf_hub_download(self.repo, inside, repo_type="dataset", revision=self.commit))
        except Exception as error:
            raise BadRow(f"cannot be downloaded ({first_line(error)})", "check the network") from None
        return LocalFolder(path.parent).read(path.name)


Folder = LocalFolder | StoredFolder | HubFolder


def folder_of(file: SourceFile) -> Folder:
    """Where the names in a file's rows start."""
    if isinstance(file.stored, HubFile):
        return HubFolder(file.stored.repo, file.stored.commit, posixpath.dirname(file.stored.name))
    if file.stored:
        return StoredFolder(posixpath.dirname(file.stored.url))
    if file.commit:
        owner, name, inside = file.name.removeprefix("hf://datasets/").split("/", 2)
        return HubFolder(f"{owner}/{name}", file.commit, posixpath.dirname(inside))
    return LocalFolder(file.path.parent)


def is_file_name(source: ImageSource) -> bool:
    return isinstance(source, str) and not re.match(r"data:|(?!file:)\w+://", source, re.I)


@dataclass(frozen=True)
class ImageReader:
    """The default takes only images that a row holds, as a server must."""

    folder: Folder | None = None
    hosts: tuple[str, ...] = ()
    """Those that a URL may name."""

    def load(self, source: ImageSource, keep: Callable[[str, bytes], None]) -> ImageInfo:
        """Reads and checks an image, and gives `keep` its hash and its bytes. Raises `BadRow`."""
        try:
            if len(content := self._read(source)) > limits.IMAGE_BYTES:
                raise BadRow(f"has more than the limit of {limits.IMAGE_BYTES:,} bytes", "scale it down")
            info = describe_image(content)
        except BadRow as fault:
            raise BadRow(f"{_called(source)} {fault.cause}", fault.fix) from None
        keep(info["sha256"], content)
        return info

    def _read(self, source: ImageSource) -> bytes:
        if isinstance(source, bytes):
            return source
        try:
            if source[:5].lower() == "data:":
                return base64.urlsafe_b64decode(source.partition(",")[2] + "==")
            if not is_file_name(source):
                return self._fetch(source)
            if not self.folder:
                raise BadRow("names a file, and none is read here", "send its bytes as a data URL")
            return self.folder.read(source)
        except FileNotFoundError:
            raise BadRow("is missing", "add it, or mend its name") from None
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"cannot be read ({first_line(error)})", "mend it") from None

    def _fetch(self, url: str) -> bytes:
        check = self._check_host

        class Redirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *arguments: Any) -> Any:
                check(arguments[-1])
                return super().redirect_request(*arguments)

        check(url)
        address = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with urllib.request.build_opener(Redirects).open(address, timeout=_TIMEOUT_SECONDS) as response:
            return response.read(_MOST)

    def _check_host(self, url: str) -> None:
        parts = urlsplit(url)
        host = parts.hostname or ""
        if parts.scheme not in ("http", "https"):
            raise BadRow("is not an http or https URL", "download it, and name the file")
        if not any(fnmatch(host, allowed.lower()) for allowed in self.hosts):
            allowing = f", or add `images: {{fetch_from: [{host}]}}` to the recipe" if self.folder else ""
            raise BadRow(f"is on {host}, which nothing is fetched from", f"download it{allowing}")


def _inside(folder: str, name: str, place: str) -> str:
    """A file's name from the top of a dataset. A row that is not on this machine may name no file here."""
    joined = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
    if re.match(r"/|\.\.(/|$)", joined) or re.match(r"~|\w+:", name):
        raise BadRow(f"lies outside {place}", "name it relative to the row's file")
    return joined


def _called(source: ImageSource) -> str:
    if isinstance(source, bytes) or source[:5].lower() == "data:":
        return "an image that it holds"
    return f"its image `{(source if is_file_name(source) else without_query(source))[:200]}`"
