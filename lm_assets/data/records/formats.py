"""Record formats: functions that turn one dataset's fields into a shape that is recognised."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import molecules, multiple_choice
from lm_assets.data.records.user_code import load_function, read_code
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.spelling import did_you_mean

Format = Callable[[Any], Any]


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
    if ":" not in name:
        raise UserError(
            f"format: there is no `{name}`{did_you_mean(name, BUILT_IN) or '.'} "
            f"The formats are {', '.join(BUILT_IN)}, or your own as `file.py:function`."
        )
    return read_code("format", project, name)


def load_format(name: str, code: str | None) -> Format:
    return BUILT_IN[name.lower()] if code is None else load_function("format", name, code)


def formatted(name: str, code: str | None, row: Any) -> Any:
    function = load_format(name, code)
    try:
        return function(row)
    except BadRow:
        raise
    except KeyError as error:
        raise BadRow(f"has no {error}, which the format `{name}` needs", "add it or remove the row") from None
    except Exception as error:
        raise BadRow(
            f"the format `{name}` fails on it ({type(error).__name__}: {first_line(error)})", "mend either"
        ) from None
