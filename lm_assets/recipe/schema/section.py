"""What every section of a recipe has."""

from dataclasses import field, fields, is_dataclass
from functools import cache
from typing import Any, ClassVar, get_args, get_type_hints


def limits(default: Any, **bounds: float) -> Any:
    return field(default=default, metadata=bounds)


class Section:
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    @classmethod
    @cache
    def subsection(cls, key: str) -> "type[Section] | None":
        """The section that `key` holds, alone or in a list."""
        pending = [get_type_hints(cls).get(key)]
        while pending:
            hint = pending.pop()
            if isinstance(hint, type) and issubclass(hint, Section):
                return hint
            pending.extend(get_args(hint))
        return None

    @classmethod
    def keys(cls) -> list[str]:
        assert is_dataclass(cls)
        return [entry.name for entry in fields(cls)]
