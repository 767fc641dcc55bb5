"""A request to stop. The training loop saves a checkpoint first, and other work ends at once."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

asked = threading.Event()
_can_save = threading.Event()


def ask() -> None:
    asked.set()
    if not _can_save.is_set():
        os._exit(1)


@contextmanager
def deferred() -> Iterator[None]:
    _can_save.set()
    yield
    # After an error it stays set, so that the message gets out.
    _can_save.clear()
