"""Record formats: functions that turn a dataset's own fields into a shape that we recognise."""

import inspect
import types
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import molecules, multiple_choice
from lm_assets.data.records.record import Record
from lm_assets.data.records.shapes import Seen, to_records
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.schema import Columns
from lm_assets.recipe.spelling import nearest

Format = Callable[[Any], Any]
Reader = Callable[[Any, Columns | None, Seen], list[Record]]


def metamathqa(row: dict[str, Any]) -> dict[str, str]:
    instruction, _, rest = row["query"].partition("\n")
    return {"instruction": instruction, "input": rest, "output": row["response"]}


def code_feedback(row: dict[str, Any]) -> dict[str, Any]:
    return {"messages": row["messages"]}


def madlad(row: dict[str, Any]) -> str:
    return row["text"].replace("\\n", "\n").replace("\\t", "\t")


BUILT_IN: dict[str, Format] = {
    "chemlactica": molecules.tagged,
    "metamathqa": metamathqa,
    "code_feedback": code_feedback,
    "madlad": madlad,
    **multiple_choice.FORMATS,
}


def format_code(project: Path, name: str) -> str | None:
    """The source of a user's format, which is part of the fingerprint. None for a built-in one."""
    if name.lower() in BUILT_IN:
        return None
    file, colon, _ = name.rpartition(":")
    if not colon:
        raise UserError(
            f"format: there is no `{name}`; did you mean `{nearest(name, BUILT_IN)}`? "
            f"The formats are {', '.join(BUILT_IN)}, or your own as `file.py:function`."
        )
    try:
        return (project / file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"format: `{file}` cannot be read ({first_line(error)}); mend the path.") from None


@lru_cache(maxsize=32)
def load_format(name: str, code: str | None) -> Format:
    if code is None:
        return BUILT_IN[name.lower()]
    file, _, function = name.rpartition(":")
    module = types.ModuleType(__name__)  # Dataclasses look their module up by name, so it must be a real one.
    module.__file__ = file
    try:
        exec(compile(code, file, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"format: {file} fails on import: {type(error).__name__}: {error}") from None
    if not callable(getattr(module, function, None)):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(
            f"format: {file} has no function `{function}`; it has {', '.join(defined) or 'none'}."
        )
    return getattr(module, function)


def apply_format(name: str, code: str | None, row: Any, read: Reader = to_records) -> list[Record]:
    return read(formatted(name, code, row), None, Seen())


def formatted(name: str, code: str | None, row: Any) -> Any:
    function = load_format(name, code)
    try:
        return function(row)
    except BadRow:
        raise
    except KeyError as error:
        raise BadRow(f"has no {error}, which the format `{name}` needs; add it or remove the row") from None
    except Exception as error:
        raise BadRow(
            f"the format `{name}` fails on it ({type(error).__name__}: {first_line(error)}); mend either"
        ) from None
