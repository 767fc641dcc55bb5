"""Records where a fast path gave way to a slower one in this process, and logs each once."""

from lm_assets.progress import Log, Notice

_reasons: dict[str, str] = {}
_logs: list[Log] = []


def report_to(log: Log) -> None:
    """Forgets the fallbacks so far, and logs later ones here. A job calls this as it starts."""
    _reasons.clear()
    _logs[:] = [log]


def note(path: str, reason: str) -> None:
    if not taken(path):
        _reasons[path] = reason
        for log in _logs:
            log(Notice(f"No {path}: {reason}."))


def taken(path: str) -> bool:
    return path in _reasons


def reasons() -> dict[str, str]:
    return dict(_reasons)
