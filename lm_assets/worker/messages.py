"""What a worker says to the process that follows it. Each message travels as a line of JSON."""

import json
from dataclasses import dataclass
from typing import Any, get_args

from lm_assets.errors import Diverged, Stopped, UserError
from lm_assets.progress import Notice, SavedOnStop, TrainingStep
from lm_assets.store.result import Damaged


@dataclass(frozen=True)
class LogLine:
    text: str
    notice: bool = False
    progress: list[int] | None = None
    """The step and the number of steps, where it is a training run's progress line."""
    saved_at: int | None = None

    @classmethod
    def of(cls, line: str) -> "LogLine":
        progress = [line.step, line.steps] if isinstance(line, TrainingStep) else None
        saved_at = line.step if isinstance(line, SavedOnStop) else None
        return cls(str(line), isinstance(line, Notice), progress, saved_at)

    def line(self) -> str:
        """The line, with the type that it was logged with."""
        if self.progress:
            return TrainingStep(self.text, *self.progress)
        if self.saved_at is not None:
            return SavedOnStop(self.saved_at, self.text)
        return Notice(self.text) if self.notice else self.text


@dataclass(frozen=True)
class Finished:
    metrics: Any
    """Their type depends on the task. Only those from the main process are used."""


@dataclass(frozen=True)
class Refused:
    """A fault that the user can mend, or a stop that they asked for."""

    text: str
    damaged: bool = False
    """Whether it withdrew a damaged input, which can be built again."""
    diverged_at: int | None = None
    saved_at: int | None = None

    @classmethod
    def of(cls, error: Exception) -> "Refused":
        steps = [error.step if isinstance(error, kind) else None for kind in (Diverged, Stopped)]
        return cls(str(error), isinstance(error, Damaged), *steps)

    def error(self, suffix: str = "") -> UserError:
        """The exception to raise, with the type that decides what the build does next."""
        if self.diverged_at is not None:
            return Diverged(self.text + suffix, self.diverged_at)
        return (Damaged if self.damaged else UserError)(self.text + suffix)


@dataclass(frozen=True)
class Crashed:
    traceback: str


@dataclass(frozen=True)
class OutOfMemory:
    """The job can start again, with micro-batches of this size."""

    micro_batch_tokens: int


@dataclass(frozen=True)
class Exited:
    """The worker's process has ended. Whatever started the worker sends this."""

    status: int


Message = LogLine | Finished | Refused | Crashed | OutOfMemory | Exited
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, vars(message)]) + "\n"


def decode(line: str | bytes) -> Message:
    name, values = json.loads(line)
    return _TYPES[name](**values)
