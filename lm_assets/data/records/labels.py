"""Notices where rows that are read as plain text have labels or pictures, which would be left out."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from lm_assets.data.limits import BadFile
from lm_assets.data.records import flags
from lm_assets.data.records.fields import UnknownShape, field_name, fields_of

_LONG_TEXT = 500
"""Characters. Texts that are longer on average are documents, and most fields beside them describe them."""
_FEW_VALUES = 20
_FIELDS_WATCHED = 200

_ALWAYS = re.compile(
    r"(\w+_)?(labels?|class(es)?|intents?|sentiment|polarity|emotions?|summary|translation)(_?(text|name|id|\d))?"
    r"|category|target|y|output|completion|answers?|response|solution"
)
_BESIDE_SHORT_TEXTS = re.compile(r"(\w+_)?(topics?|tags?|categories|category|score|rating|stars|spam|toxic)")
_DESCRIBING = re.compile(
    r"(\w*_)?(u?u?id|idx|index|no|number|key|hash|sha\d*|url|uri|link|domain|source|src|origin|path|file|filename"
    r"|title|headline|author|publisher|name|date|time|timestamp|at|created|updated|added|year|month|version"
    r"|lang|language|licen[cs]e|meta|metadata|dump|split|subset|dataset|page|chapter|section|chunk|line"
    r"|count|length|len|size|tokens|words|chars|ext|format)s?_*|unnamed:_\d+|__\w+__"
)
_CODE = re.compile(r"\S*\d\S*|\d{4}-\d\d-\d\d .*")
"""A number, an id or a date, which is a label only if few values recur."""


def _labels(keys: list[str]) -> list[str]:
    always = [key for key in keys if _ALWAYS.fullmatch(field_name(key))]
    return always or [key for key in keys if _BESIDE_SHORT_TEXTS.fullmatch(field_name(key))]


def label_field(keys: list[str]) -> str | None:
    """The one field that holds an image's label or caption, unless that is unclear."""
    labels = _labels(keys) or [key for key in keys if field_name(key) in ("caption", "description")]
    return labels[0] if len(labels) == 1 else None


def text_and_label(keys: list[str]) -> tuple[str, str] | None:
    """The fields that hold a text and its label, unless that is unclear or the row has a known shape."""
    try:
        text = fields_of(tuple(keys), None).names.get("text")
        if not text:
            return None
    except UnknownShape:
        text = None
    names = {key: field_name(key) for key in keys if key != text}
    labels = _labels(list(names))
    others = [key for key, name in names.items() if key not in labels and not _DESCRIBING.fullmatch(name)]
    texts = [text] if text else others
    return (texts[0], labels[0]) if len(texts) == len(labels) == 1 else None


@lru_cache(maxsize=256)
def _watched(keys: frozenset[str]) -> list[tuple[str, bool]]:
    """The fields that are not known to describe a text, each with whether it may name a picture."""
    names = {key: field_name(key) for key in sorted(keys)}
    watched = [
        (key, flags.may_name_media(name))
        for key, name in names.items()
        if _ALWAYS.fullmatch(name) or flags.may_name_media(name) or not _DESCRIBING.fullmatch(name)
    ]
    return sorted(watched, key=lambda entry: not _ALWAYS.fullmatch(names[entry[0]]))[:_FIELDS_WATCHED]


@dataclass
class BesideText:
    """What a file's rows hold besides a text that was recognised by its field's name."""

    text_field: str = ""
    rows: int = 0
    characters: int = 0
    values: dict[str, set[str]] = field(default_factory=dict)
    """The first few different values of each field that may be a label."""
    media: set[str] = field(default_factory=set)

    def add(self, row: dict[str, Any], text_field: str, text: str, unused: frozenset[str]) -> None:
        self.text_field, self.rows, self.characters = text_field, self.rows + 1, self.characters + len(text)
        for key, may_be_media in _watched(unused):
            if (value := row.get(key)) in (None, "", [], {}):
                continue
            if may_be_media:
                self.media.update([key] if flags.names_media(field_name(key), value) else [])
            elif len(values := self.values.setdefault(key, set())) <= _FEW_VALUES:
                values.add(str(value)[:100])

    def update(self, other: "BesideText") -> None:
        self.text_field = self.text_field or other.text_field
        self.rows, self.characters = self.rows + other.rows, self.characters + other.characters
        self.media |= other.media
        for key, values in other.values.items():
            if len(known := self.values.setdefault(key, set())) <= _FEW_VALUES:
                known |= values

    def check(self) -> None:
        text, short = self.text_field, self.characters < _LONG_TEXT * self.rows
        alone = f"`columns: {{text: {text}}}` to train on the text alone"
        for key in sorted(key for key in self.media if short or "url" not in field_name(key)):
            raise BadFile(
                f"its `{key}` names pictures or recordings, which would be left out; add to the source "
                f"`columns: {{image: {key}, completion: {text}}}` to teach a vision-language model to write "
                f"the text for a picture, or {alone}"
            )
        for key in (key for key in self.values if self._is_label(key, short)):
            raise BadFile(
                f"would be trained as plain text, without its `{key}`; add to the source "
                f"`columns: {{prompt: {text}, completion: {key}}}` to teach the model to give that, "
                f"`columns: {{prompt: {key}, completion: {text}}}` to teach it to write the text, or {alone}"
            )

    def _is_label(self, key: str, short: bool) -> bool:
        name, values = field_name(key), self.values[key]
        if _ALWAYS.fullmatch(name) or (short and _BESIDE_SHORT_TEXTS.fullmatch(name)):
            return True
        if not short or len(values) < 2 or any(value.startswith("{") for value in values):
            return False
        return len(values) <= min(_FEW_VALUES, self.rows / 2) or not all(map(_CODE.fullmatch, values))
