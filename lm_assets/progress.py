"""Progress lines that read as well in a log as in a terminal."""

import re
import time
from collections.abc import Callable

Log = Callable[[str], None]
"""Takes a line. A line that code must recognise has a type of its own, which holds its facts."""

SECONDS_BETWEEN_LINES = 5.0


class Notice(str):
    """A line that one run says once, however many of its jobs give it."""


class TrainingStep(str):
    """The progress line of a training run."""

    step: int
    steps: int

    def __new__(cls, text: str, step: int, steps: int) -> "TrainingStep":
        line = super().__new__(cls, text)
        line.step, line.steps = step, steps
        return line


class SavedOnStop(str):
    """Says that a run saved a checkpoint when it was asked to stop."""

    step: int

    def __new__(cls, step: int, text: str | None = None) -> "SavedOnStop":
        line = super().__new__(cls, text or f"Stopped after saving step {step}.")
        line.step = step
        return line


def step_counts(line: str) -> dict[str, int]:
    """The `step` and `steps` of a training run's progress line. Any other line has none."""
    return {"step": line.step, "steps": line.steps} if isinstance(line, TrainingStep) else {}


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Progress:
    """Reports the share done and the time left. Work that ends within seconds stays silent."""

    def __init__(self, log: Log, label: str, total: float, done: float = 0) -> None:
        self.log, self.label, self.total, self.done_at_start = log, label, total, done
        self.started = self.reported = time.monotonic()

    def update(self, done: float, detail: str = "", force: bool = False) -> None:
        now = time.monotonic()
        if done <= self.done_at_start or (now - self.reported < SECONDS_BETWEEN_LINES and not force):
            return
        self.reported = now
        left = (now - self.started) * max(self.total - done, 0) / (done - self.done_at_start)
        parts = [f"{self.label}: {min(done / self.total, 1):.0%}", detail, f"{duration(left)} left"]
        self.log(", ".join(part for part in parts if part))


def printable(text: str) -> str:
    """A user's text, with the control characters that a terminal would obey spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
