"""The one exception that users see without a traceback."""


class UserError(Exception):
    """A fault that the user can mend. The message says where it is and what to change."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
