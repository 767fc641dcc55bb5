"""What a worker says to the process that follows it. Each message travels as a line of JSON."""

import json
from dataclasses import dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class LogLine:
    text: str
    notice: bool = False


@dataclass(frozen=True)
class Finished:
    metrics: Any
    """Of the task's own type. Only the main process's count."""


@dataclass(frozen=True)
class Refused:
    """A fault that the user can mend, or a stop that they asked for."""

    text: str
    damaged: bool = False
    """Whether it withdrew a damaged input, which can be built again."""


@dataclass(frozen=True)
class Crashed:
    traceback: str


@dataclass(frozen=True)
class OutOfMemory:
    """The job can start again, with micro-batches of this size."""

    micro_batch_tokens: int


@dataclass(frozen=True)
class Exited:
    """Said for the worker, by whatever started it."""

    status: int


Message = LogLine | Finished | Refused | Crashed | OutOfMemory | Exited
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, vars(message)]) + "\n"


def decode(line: str | bytes) -> Message:
    name, values = json.loads(line)
    return _TYPES[name](**values)
