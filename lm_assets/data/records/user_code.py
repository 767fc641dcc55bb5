"""Loads the user's functions, which a recipe names as `file.py:function`."""

import inspect
import types
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError, first_line


def read_code(key: str, project: Path, name: str) -> str:
    file = name.rpartition(":")[0]
    try:
        return (project / file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{key}: `{file}` cannot be read ({first_line(error)}); mend the path.") from None


@lru_cache(maxsize=32)
def load_function(key: str, name: str, code: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    module = types.ModuleType(__name__)  # Dataclasses look their module up by name, so it must be a real one.
    module.__file__ = file
    try:
        exec(compile(code, file, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"{key}: {file} fails on import: {type(error).__name__}: {error}") from None
    if not callable(getattr(module, function, None)):
        defined = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{key}: {file} has no function `{function}`; it has {', '.join(defined) or 'none'}.")
    return getattr(module, function)
