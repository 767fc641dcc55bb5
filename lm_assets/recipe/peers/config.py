"""A peer's config, as a tree of keys with their dotted names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lm_assets.recipe.spelling import KeyFault

_ON, _OFF = ("true", "yes", "on"), ("false", "no", "off", "none", "null")


@dataclass(frozen=True)
class Key:
    """One key and what lies under it. A key that is absent has the value None."""

    name: str
    value: Any

    def __getitem__(self, part: str) -> "Key":
        value = self.value.get(part) if isinstance(self.value, dict) else None
        return Key(f"{self.name}.{part}".removeprefix("."), value)

    def __bool__(self) -> bool:
        """Whether it is set to something, and is not switched off."""
        return bool(self.value) and not (isinstance(self.value, str) and self.value.strip().lower() in _OFF)

    @property
    def given(self) -> bool:
        return self.value not in (None, "", [], {})

    def first(self, names: str) -> "Key":
        """The first of these keys that is given."""
        keys = [self[name] for name in names.split()]
        return next((key for key in keys if key.given), keys[0])

    def children(self) -> list["Key"]:
        if isinstance(self.value, dict):
            return [Key(self[str(part)].name, value) for part, value in self.value.items()]
        if isinstance(self.value, list):
            return [Key(f"{self.name}.{at}", value) for at, value in enumerate(self.value)]
        return [self] if self.given else []

    def leaves(self) -> Iterator["Key"]:
        nested = self.value if isinstance(self.value, list) else [self.value]
        if self.given and any(isinstance(item, dict) for item in nested):
            for child in self.children():
                yield from child.leaves()
        else:
            yield self

    def number(self, default: Any = None) -> Any:
        if not self.given:
            return default
        try:
            number = float(str(self.value))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise KeyFault(self.name, "should be a number.")
        return int(number) if number.is_integer() else number

    def flag(self, default: bool = False) -> bool:
        if not self.given:
            return default
        if (word := str(self.value).strip().lower()) not in (*_ON, *_OFF, "0", "1"):
            raise KeyFault(self.name, "should be true or false.")
        return word in (*_ON, "1")

    def text(self, default: str = "") -> str:
        if isinstance(self.value, dict | list) and self.given:
            raise KeyFault(self.name, "should be one piece of text.")
        return str(self.value) if self.given else default

    def word(self, default: str = "") -> str:
        return self.text(default).strip().lower()

    def names(self) -> list[str]:
        """The names in a list, or in text that separates them with commas."""
        listed = isinstance(self.value, list)
        items = [child.text() for child in self.children()] if listed else self.text().split(",")
        return [item.strip() for item in items if item.strip()]
