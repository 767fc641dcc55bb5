"""Messages that travel from one machine to another through a file."""

import time
from contextlib import suppress
from pathlib import Path

from lm_assets.worker.messages import Message, decode, encode


class MessageFile:
    """A file with one writer at a time. Each use reopens it, since NFS shows changes only on opening."""

    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0

    def send(self, message: Message) -> None:
        with self.path.open("a") as file:
            file.write(encode(message))

    def read_new(self) -> list[Message]:
        with self.path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        messages = []
        for line in lines:
            with suppress(ValueError):  # A killed writer's last line may be cut short.
                messages.append(decode(line))
        return messages


def poll_interval(since: float, longest: float) -> float:
    """The seconds to wait between two polls. They grow with the time `since` the last change."""
    return min(0.2 + (time.monotonic() - since) / 20, longest)
