"""What a run prints: progress and plain errors. Dagster's own events stay in the UI's log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import dagster as dg

from lm_assets.errors import UserError
from lm_assets.progress import printable


@contextmanager
def plain_failures() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise dg.Failure(str(error), allow_retries=False) from None


class _Terminal:
    """A standard stream as it is before the run starts.

    Dagster then points the stream at a file, and echoes that through a `tail` which can lose the last lines.
    """

    def __init__(self, stream: TextIO) -> None:
        self.encoding, self.file = stream.encoding, os.fdopen(os.dup(stream.fileno()), "wb", buffering=0)

    def print(self, text: str) -> None:
        with suppress(OSError):  # A closed pipe or terminal must not end the run.
            self.file.write(f"{printable(text)}\n".encode(self.encoding, "backslashreplace"))


class _Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.out, self.err = _Terminal(sys.stdout), _Terminal(sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        meta = getattr(record, "dagster_meta", {})
        text = meta.get("orig_message", record.getMessage())
        if event := getattr(record, "dagster_event", None) or meta.get("dagster_event"):
            if event.is_step_failure:
                data = event.event_specific_data
                if data.error and data.error.cls_name == "DagsterAssetCheckFailedError":
                    return  # The check has given its reason.
                if data.error and data.error.cls_name == "DagsterExecutionInterruptedError":
                    return self.err.print("Stopped. The same command carries on.")
                text = (
                    data.user_failure_data.description
                    if data.user_failure_data
                    else data.error_display_string
                )
            elif "blocked by limit for pool" not in text:
                return
        if record.levelno >= logging.INFO or event:
            (self.err if record.levelno >= logging.WARNING else self.out).print(text)


@dg.logger({}, description="Prints progress and errors as plain lines.")
def console(context: dg.InitLoggerContext) -> logging.Logger:
    logger = logging.Logger("lm_assets")
    logger.addHandler(_Console())
    return logger
