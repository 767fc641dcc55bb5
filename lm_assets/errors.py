"""The exceptions that users see without a traceback."""

from lm_assets.progress import SavedOnStop


class UserError(Exception):
    """A fault that the user can mend. The message says where it is and what to change."""


class Diverged(UserError):
    """A run's loss or gradient was not finite at this step."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Stopped(UserError):
    """A run that was asked to stop, and saved a checkpoint at this step first."""

    def __init__(self, step: int) -> None:
        super().__init__(f"{SavedOnStop(step)} The same command carries on from there.")
        self.step = step


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
