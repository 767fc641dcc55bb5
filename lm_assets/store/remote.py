"""A folder in object storage, through fsspec. Nothing here renames, and transient errors are retried."""

import errno
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from lm_assets.errors import UserError, first_line
from lm_assets.store.atomic import aside, sync

PATIENCE_SECONDS = 180.0
# Asking again would give the same answer.
_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError)
_PROBE = "conditional_writes.json"
_DELETIONS_AT_ONCE = 32

Answer = TypeVar("Answer")


class _Rejected(UserError):
    """Storage does not take a request of this form, however often it is asked."""


class _Denied(UserError):
    """The credentials are missing or wrong, or lack the right to this request."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class _Unreachable(UserError):
    """A failure that may pass, so the request is tried again."""


class Remote:
    def __init__(self, url: str, patient: bool = True) -> None:
        import fsspec

        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        # Google's storage, among others, rejects the checksums that botocore adds. Our files have hashes.
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        os.environ.setdefault("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
        self.url, self.patient = url.rstrip("/"), patient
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
        if only_if_new and self.writes_conditionally:
            with suppress(FileExistsError):
                self._put(key, value, mode="create")
        elif not (only_if_new and self.version(key)):
            self._put(key, value)

    @cached_property
    def writes_conditionally(self) -> bool:
        """Whether storage obeys `If-None-Match`. Some reject it, and some pass over it."""
        try:
            for _ in range(2):
                self._put(_PROBE, {}, mode="create")
        except (FileExistsError, _Rejected) as error:
            return isinstance(error, FileExistsError)
        return False

    def version(self, key: str) -> str | None:
        """The object's ETag, which changes with its content. None where it is missing."""
        with suppress(FileNotFoundError):
            return str(self._patiently(lambda: self.files.info(self._at(key))).get("ETag", "unknown"))
        return None

    def replace_json(self, key: str, version: str, value: Any) -> None:
        """Overwrites the object, or with None removes it, unless it has changed since `version`."""
        with suppress(FileExistsError, FileNotFoundError):
            if self._is_s3 and self.writes_conditionally:
                request = {} if value is None else {"Body": _encoded(value)}
                with suppress(_Rejected):
                    self._call("put_object" if request else "delete_object", key, IfMatch=version, **request)
                    return
            if self.version(key) == version:
                self.remove(key) if value is None else self._put(key, value)

    def age(self, key: str) -> float | None:
        """The seconds since it was written, by storage's own clock. None where that cannot be told."""
        with suppress(FileNotFoundError, KeyError):
            if self._is_s3:
                head = self._call("head_object", key)
                now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])
                return (now - head["LastModified"]).total_seconds()
        return None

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

    def read_range(self, key: str, start: int, size: int) -> bytes:
        return self._patiently(lambda: self.files.cat_file(self._at(key), start=start, end=start + size))

    def sha256(self, key: str) -> str:
        def read() -> str:
            with self.files.open(self._at(key), block_size=1 << 24) as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        return self._patiently(read)

    def listing(self, key: str = "") -> dict[str, dict[str, Any]]:
        """Every object at or under `key`, by its name from there. fsspec follows the listing's pages."""
        at = self._at(key)
        objects = self._patiently(lambda: self.files.find(at, detail=True))
        return {
            name.removeprefix(at).lstrip("/"): details
            for name, details in objects.items()
            if not name.endswith("/")
        }

    def remove(self, key: str) -> None:
        """Removes the object, or all that is under it."""
        self.delete([f"{key}/{name}" for name in self.listing(key)])

    def remove_all(self, keys: list[str]) -> None:
        """Tidies away objects that do no harm if they stay, as they do for one who may not delete."""
        with suppress(_Denied):
            self.delete(keys)

    def delete(self, keys: list[str]) -> None:
        """Deletes exactly these objects, and so none that has come since they were listed, or raises.

        Each takes a request. Not all storage can delete many in one, and s3fs drops the errors of such a one.
        """
        with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as pool:
            list(pool.map(self._delete_one, keys))

    def _delete_one(self, key: str) -> None:
        try:
            with suppress(FileNotFoundError):
                self._patiently(lambda: self.files.rm_file(self._at(key)))
        except _Denied as denied:
            raise _Denied(
                f"{self.url}/{key.rstrip('/')} cannot be deleted ({denied.reason}); use credentials that "
                "have the right to, which is s3:DeleteObject on Amazon S3."
            ) from None

    @property
    def _is_s3(self) -> bool:
        return hasattr(self.files, "call_s3")

    def _call(self, operation: str, key: str, **options: Any) -> Any:
        bucket, name, _ = self.files.split_path(self._at(key))
        request = partial(self.files.call_s3, operation, Bucket=bucket, Key=name, **options)
        return self._patiently(request, "IfMatch" in options)

    def _put(self, key: str, value: Any, mode: str = "overwrite") -> None:
        self._writing(
            lambda: self.files.pipe_file(self._at(key), _encoded(value), mode=mode), mode == "create"
        )

    def _at(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def _writing(self, action: Callable[[], Any], conditional: bool = False) -> None:
        try:
            self._patiently(action, conditional)
        except FileNotFoundError as error:
            raise UserError(
                f"{self.url}: cannot be written ({first_line(error)}); create the bucket."
            ) from None

    def _patiently(self, action: Callable[[], Answer], conditional: bool = False) -> Answer:
        import tenacity  # Like fsspec, a worker needs it only with object storage.

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Unreachable),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS * self.patient),
            wait=tenacity.wait_exponential(0.5, max=5),
            reraise=True,
        )
        return retrying(self._attempt, action, conditional)

    def _attempt(self, action: Callable[[], Answer], conditional: bool) -> Answer:
        """Runs a request once, and turns storage's errors into ones that tell what to do next."""
        try:
            return action()
        except _FINAL:
            raise
        except Exception as error:
            if "(PreconditionFailed)" in str(error.__cause__):  # s3fs knows only Amazon's wording of it.
                raise FileExistsError(self.url) from None
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise _Denied(
                    f"{self.url}: access is refused ({first_line(error)}); check AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or for an EC2 role set AWS_EC2_METADATA_DISABLED=false.",
                    first_line(error),
                ) from None
            if (status := _status(error)) == 501 or (conditional and status in (400, 405)):
                raise _Rejected(f"{self.url}: storage rejects a request ({first_line(error)}).") from None
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise
            raise _Unreachable(
                f"{self.url}: cannot be reached ({first_line(error)}). Nothing is lost; "
                "run the same command once it is back."
            ) from None


def _status(error: Exception) -> int | None:
    """The HTTP status behind one of s3fs's errors."""
    answer = getattr(error.__cause__, "response", None)
    return answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None


def _encoded(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()
