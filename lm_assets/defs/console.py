"""What a run prints: progress and plain errors. Dagster's own events stay in the UI's log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import dagster as dg

from lm_assets.bare_command import STOPPED
from lm_assets.defs.internals import silence_log_watchers
from lm_assets.errors import UserError
from lm_assets.progress import printable

_INTERRUPTS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")
_stop_messages: list[str] = []
"""What jobs logged as they were stopped. It is global, since a step and its run have separate loggers."""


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
            if _is_stop(event):
                self.err.print(_stop_messages.pop() if _stop_messages else STOPPED)
                # The event has been stored, and Dagster's command would add that the run failed.
                raise SystemExit(130)
            if event.is_step_failure:
                data = event.event_specific_data
                if data.error and data.error.cls_name == "DagsterAssetCheckFailedError":
                    return  # The check has given its reason.
                if data.error and data.error.cls_name in _INTERRUPTS:
                    return
                text = (
                    data.user_failure_data.description
                    if data.user_failure_data
                    else data.error_display_string
                )
            elif "blocked by limit for pool" not in text:
                return
        elif type(sys.exception()).__name__ in _INTERRUPTS and record.levelno >= logging.INFO:
            return _stop_messages.append(text)
        if record.levelno >= logging.INFO or event:
            (self.err if record.levelno >= logging.WARNING else self.out).print(text)


def _is_stop(event: dg.DagsterEvent) -> bool:
    error = getattr(event.event_specific_data, "error", None)
    ended = event.event_type in (dg.DagsterEventType.RUN_FAILURE, dg.DagsterEventType.RUN_CANCELED)
    return ended and error is not None and error.cls_name in _INTERRUPTS


@dg.logger({}, description="Prints progress and errors as plain lines.")
def console(context: dg.InitLoggerContext) -> logging.Logger:
    silence_log_watchers()
    logger = logging.Logger("lm_assets")
    logger.addHandler(_Console())
    return logger
