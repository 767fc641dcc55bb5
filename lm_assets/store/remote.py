"""A folder in object storage, through fsspec. Nothing here renames, and transient errors are retried."""

import errno
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lm_assets.errors import UserError, first_line
from lm_assets.store.atomic import aside, sync

PATIENCE_SECONDS = 180.0
# Asking again would give the same answer.
_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError)

Answer = TypeVar("Answer")


class Remote:
    def __init__(self, url: str) -> None:
        import fsspec

        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        self.url = url.rstrip("/")
        try:
            self.files, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError as error:
            raise UserError(f"{url}: {first_line(error)}. For S3, run `pip install s3fs`.") from None
        except ValueError as error:
            raise UserError(f"{url}: {first_line(error)}. Write it as s3://BUCKET/FOLDER.") from None

    def read_json(self, key: str) -> Any:
        """The value, or None where it is missing or damaged."""
        try:
            return json.loads(self._patiently(lambda: self.files.cat_file(self._at(key))))
        except (FileNotFoundError, ValueError):
            return None

    def write_json(self, key: str, value: Any, only_if_new: bool = False) -> None:
        content, mode = json.dumps(value, indent=2).encode(), "create" if only_if_new else "overwrite"
        try:
            self._writing(lambda: self.files.pipe_file(self._at(key), content, mode=mode))
        except FileExistsError:
            return

    def upload(self, path: Path, key: str) -> None:
        self._writing(lambda: self.files.put_file(str(path), self._at(key)))

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = aside(path)
        try:
            self._patiently(lambda: self.files.get_file(self._at(key), str(draft)))
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def sha256(self, key: str) -> str:
        def read() -> str:
            with self.files.open(self._at(key), block_size=1 << 24) as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        return self._patiently(read)

    def listing(self, key: str = "") -> dict[str, dict[str, Any]]:
        """Every object at or under `key`, by its name from there. fsspec follows the listing's pages."""
        at = self._at(key)
        found = self._patiently(lambda: self.files.find(at, detail=True))
        return {
            name.removeprefix(at).lstrip("/"): details
            for name, details in found.items()
            if not name.endswith("/")
        }

    def remove(self, key: str) -> None:
        """The object, or all that is under it."""
        if names := [self._at(f"{key}/{name}") for name in self.listing(key)]:
            self._patiently(lambda: self.files.rm(names))

    def _at(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def _writing(self, action: Callable[[], Any]) -> None:
        try:
            self._patiently(action)
        except FileNotFoundError as error:
            raise UserError(
                f"{self.url}: cannot be written ({first_line(error)}); create the bucket."
            ) from None

    def _patiently(self, action: Callable[[], Answer]) -> Answer:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.5
        while True:
            try:
                return action()
            except _FINAL:
                raise
            except Exception as error:
                if "(PreconditionFailed)" in str(error.__cause__):  # s3fs knows only Amazon's wording of it.
                    raise FileExistsError(self.url) from None
                if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                    raise UserError(
                        f"{self.url}: access is refused ({first_line(error)}); check AWS_ACCESS_KEY_ID and "
                        "AWS_SECRET_ACCESS_KEY, or for an EC2 role set AWS_EC2_METADATA_DISABLED=false."
                    ) from None
                if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                    raise
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self.url}: cannot be reached ({first_line(error)}). Nothing is lost; "
                        "run the same command once it is back."
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 5)
