"""Takes the images out of a row, however it writes them, and puts them into the row's records.

In between, the row is text with a mark where each image was, so the readers of text need no case for images.
In a record, a message has an `IMAGE_MARK` in its content for each entry of its `images`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lm_assets.data import limits
from lm_assets.data.limits import BadRow
from lm_assets.data.readers.file_types import is_picture
from lm_assets.data.records import flags
from lm_assets.data.records.fields import ABSENT, UnknownShape, field_name, field_of, fields_of
from lm_assets.data.records.labels import label_field
from lm_assets.data.records.record import IMAGE_MARK, ImageInfo, Message, Record, as_structure
from lm_assets.data.records.shapes import is_messages
from lm_assets.recipe.schema import Columns

ImageSource = str | bytes
"""An image's bytes, or its file's name, URL or data URL."""

_MARKER, _END = "<image>", "\ufdd1"
_PLACE = re.compile(rf"{IMAGE_MARK}(\d{{0,9}}){_END}|{_MARKER}")
"""With a number, it is the place of that inline image. Otherwise it is that of the next listed one."""
_PART_TYPES = ("image", "image_url", "input_image")
_CONTENT_KEYS = ("content", "parts", "value")
_ENCODED_KEYS = ("bytes", "base64", "data")
_NESTED_KEYS = ("image", "image_url", "source", "inlineData", "inline_data", "url", "path", "value")
_BASE64_STARTS = ("/9j/4", "/9j/2", "iVBORw0KGgo", "UklGR")
_ANY_FILE = re.compile(r"file_?(name|path)?s?|paths?|(image|img|picture|photo)_\w+")
"""Fields that hold an image only if their value is the name of one, and the row is no document."""


@dataclass
class RowImages:
    """A row without its images, the `columns` to read it by, and the images."""

    row: Any
    columns: Columns | None
    inline: list[ImageSource] = field(default_factory=list)
    """Those that a message holds."""
    listed: list[ImageSource] = field(default_factory=list)
    """Those in the row's own fields, which go to its markers in order."""
    unused: set[str] = field(default_factory=set)
    """The fields that were taken out of the row, and not used."""

    @classmethod
    def of(cls, row: Any, columns: Columns | None = None) -> "RowImages":
        found = cls(row, columns and replace(columns, image=None))
        if isinstance(row, dict) and not (columns and columns.text):
            found._take_fields(columns.image if columns else None)
            ignored = set(map(field_name, columns.ignore if columns else ()))
            found.row = {k: v if field_name(k) in ignored else found._marked(v) for k, v in found.row.items()}
        elif isinstance(row, list):
            found.row = found._marked(row)
        if len(found.sources) > limits.IMAGES:
            raise BadRow(f"has more than the limit of {limits.IMAGES:,} images", "split it")
        if found.listed:
            found._add_missing_prompt()
        return found

    @property
    def sources(self) -> list[ImageSource]:
        return self.inline + self.listed

    def attach(self, record: Record, load: Callable[[ImageSource], ImageInfo]) -> None:
        """Gives each message of a record that was read from `row` its images."""
        if self.sources and not record.messages:
            raise BadRow(
                "has an image and a text, and no answer",
                "name its fields, as in `columns: {prompt: text, completion: label}`",
            )
        for side in ("messages", "chosen", "rejected"):
            if (messages := getattr(record, side)) and (self.sources or any(map(_places, messages))):
                setattr(record, side, self._with_images(messages, load))
                record.hashed = None
        if record.fields and self.inline:
            record.fields = re.sub(r"\\ufdd0\d*\\ufdd1", _MARKER, record.fields)

    def _take_fields(self, named: str | None) -> None:
        keys = [named] if named else _image_fields(self.row, self.columns)
        # Beside the image itself, a field such as `image_url` only says where that came from.
        itself = [key for key in keys if field_name(key) in ("image", "images")]
        self.unused = set(keys) - set(itself or keys)
        values = [value for key in itself or keys if (value := field_of(self.row, key)) is not ABSENT]
        self.listed = [source for value in values for source in _sources(value)]
        taken = set(map(field_name, keys))
        self.row = {key: value for key, value in self.row.items() if field_name(key) not in taken}

    def _add_missing_prompt(self) -> None:
        """A row may be just an image, with a label, a caption or two answers."""
        named, row = self.columns or Columns(), self.row
        if named.messages or any(map(is_messages, row.values())):
            return
        # A prompt is recognised only beside an answer, and an answer only beside a prompt.
        asked = _roles((*row, "solution"), named)
        answered = _roles(("prompt", *row), named).keys() & {"completion", "chosen"}
        if "messages" in asked:
            return
        prompt, answer = asked.get("prompt"), named.completion
        if not answered:
            label = label_field([key for key in row if key not in named.ignore])
            prompt, answer = (prompt or asked.get("text"), label) if label else (prompt, asked.get("text"))
        prompt = prompt or "prompt"
        if field_of(row, prompt) in (ABSENT, None, ""):
            row[prompt] = _MARKER * len(self.listed)
        if answer:
            self.columns = replace(named, prompt=prompt, completion=answer)

    def _marked(self, value: Any) -> Any:
        """A field's messages, with text in place of each image. Any other value stays as it is."""
        if isinstance(value, str) and value.lstrip().startswith("[") and "image" in value:
            with suppress(BadRow):
                parsed = as_structure(value, "")
                return marked if (marked := self._marked(parsed)) != parsed else value
        if isinstance(value, list):
            return [self._marked(item) if isinstance(item, dict) else item for item in value]
        if isinstance(value, dict) and "messages" in value:
            return value | {"messages": self._marked(value["messages"])}
        return (
            self._marked_message(value)
            if isinstance(value, dict) and {"role", "from"} & value.keys()
            else value
        )

    def _marked_message(self, message: Message) -> Message:
        key = next((key for key in _CONTENT_KEYS if key in message), "content")
        content = message.get(key)
        beside = [source for name in ("images", "image") for source in _sources(message.get(name))]
        if not (beside or isinstance(content, list)):
            return message
        if isinstance(content, list):
            content = [*map(self._marked_part, content)]
            self.listed += beside
        elif isinstance(content := content or "", str):
            content = _MARKER * (len(beside) - content.count(_MARKER)) + content
            for source in beside:
                content = content.replace(_MARKER, self._mark(source), 1)
        return {name: item for name, item in message.items() if name not in ("images", "image")} | {
            key: content
        }

    def _marked_part(self, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        kind, encoded = part.get("type"), part.get("inlineData") or part.get("inline_data")
        if kind == "tool_result":
            return self._marked_message(part)
        is_encoded = isinstance(encoded, dict) and "image/" in str(
            encoded.get("mimeType") or encoded.get("mime_type")
        )
        if kind in _PART_TYPES or is_encoded or (not kind and part.get("image")):
            return {"type": "text", "text": self._mark(_source(part))}
        return part

    def _mark(self, source: ImageSource | None) -> str:
        """Equal images get one number, so that the two sides of a pair keep an equal prompt."""
        if source and source not in self.inline and len(self.inline) <= limits.IMAGES:
            self.inline.append(source)
        return f"{IMAGE_MARK}{self.inline.index(source) if source and source in self.inline else ''}{_END}"

    def _with_images(
        self, messages: list[Message], load: Callable[[ImageSource], ImageInfo]
    ) -> list[Message]:
        markers = sum(not number for message in messages for number in _places(message))
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if self.listed and not markers and first is not None:  # As in TRL, they open the first question.
            messages, markers = list(messages), len(self.listed)
            messages[first] = _rewritten(messages[first], lambda text: _MARKER * markers + text)
        if markers != len(self.listed):
            raise BadRow(
                f"has {markers:,} image marker{'s' * (markers != 1)} for {len(self.listed):,} "
                f"image{'s' * (len(self.listed) != 1)}",
                f"write one `{_MARKER}`, or one part of the type `image`, for each",
            )
        listed = iter(self.listed)
        return [self._loaded(message, listed, load) for message in messages]

    def _loaded(
        self, message: Message, listed: Iterator[ImageSource], load: Callable[[ImageSource], ImageInfo]
    ) -> Message:
        numbers = _places(message)
        if not numbers and _END in message["content"]:
            raise BadRow(
                f"has an image in a message of the {message['role']}", "move it to one of the user's"
            )
        if not numbers:
            return message
        message = _rewritten(message, lambda text: _PLACE.sub(IMAGE_MARK, text))
        if message["content"].count(IMAGE_MARK) != len(numbers) or any(
            n and int(n) >= len(self.inline) for n in numbers
        ):
            raise BadRow("has the character U+FDD0, which stands for an image", "remove it")
        return message | {"images": [load(self.inline[int(n)] if n else next(listed)) for n in numbers]}


def _places(message: Message) -> list[str]:
    """The number at each of a message's places for an image. A reply's `<image>` is just text."""
    return _PLACE.findall(message["content"]) if message["role"] in ("user", "tool") else []


def _rewritten(message: Message, change: Callable[[str], str]) -> Message:
    """Changes its content, and moves its untrained spans along. Alpaca's copies of the content go."""
    content = message["content"]
    spans = [[len(change(content[:offset])) for offset in span] for span in message.get("untrained", ())]
    kept = {key: value for key, value in message.items() if key not in ("instruction", "input")}
    return kept | {"content": change(content)} | ({"untrained": spans} if spans else {})


def _roles(keys: tuple[str, ...], columns: Columns | None) -> dict[str, str]:
    try:
        return fields_of(keys, columns).names
    except UnknownShape:
        return {}


def _image_fields(row: dict[str, Any], columns: Columns | None) -> list[str]:
    other = set(map(field_name, (*columns.ignore, *columns.roles.values()) if columns else ()))
    names = {key: name for key in row if (name := field_name(key)) not in other}
    sure = [key for key, name in names.items() if flags.names_image(name, row[key])]
    likely = [key for key, name in names.items() if _ANY_FILE.fullmatch(name) and _names_files(row[key])]
    if (sure or likely) and "text" in _roles(tuple(row), columns):  # Web corpora link their pages' pictures.
        return [key for key in sure if not (isinstance(row[key], str) and row[key].startswith("http"))]
    return sure or likely


def _names_files(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str) and "://" not in first and is_picture(first.strip("[]\"' "))


def _sources(value: Any) -> list[ImageSource]:
    """The images in a field, which holds none, one or a list. A table's cell has a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = as_structure(value, "images")
    return list(filter(None, map(_source, value if isinstance(value, list) else [value])))


def _source(value: Any) -> ImageSource | None:
    if isinstance(value, dict):
        for encoded in filter(None, map(value.get, _ENCODED_KEYS)):
            is_bare = isinstance(encoded, str) and not encoded.startswith("data:")
            return _source(f"data:;base64,{encoded}" if is_bare else encoded)
        return next(filter(None, (_source(value.get(key)) for key in _NESTED_KEYS)), None)
    if isinstance(value, str):
        return f"data:;base64,{value}" if value.startswith(_BASE64_STARTS) else value.strip()
    if value is None or isinstance(value, bytes):
        return value
    raise BadRow(f"has {str(value)[:40]!r} for an image", "give the name of its file")
