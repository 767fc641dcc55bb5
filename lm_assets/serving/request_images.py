"""The images of a request to the server. Only those that it holds are read, and its text stays text."""

from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from lm_assets.data.images.reading import ImageReader
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import IMAGE_MARK, Message

MOST_IMAGES, IMAGE_BODY_BYTES = 64, 32 << 20
_DECODING = Lock()
"""A small file may take hundreds of megabytes once decoded, so requests take turns."""


@dataclass
class RequestImages:
    urls: list[str] = field(default_factory=list)
    pictures: dict[str, bytes] = field(default_factory=dict)
    """Their bytes by their hashes, after `attached`."""

    def marked(self, message: Message) -> Message:
        """The message with a mark in place of each `image_url` part. Raises `BadRow`."""
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {
            "content": [self._mark(message, part) if _is_image(part) else part for part in parts]
        }

    def attached(self, messages: list[Message]) -> list[Message]:
        """Gives the marked messages their images, once they are parsed. Raises `BadRow`."""
        counts = [message["content"].count(IMAGE_MARK) for message in messages]
        if sum(counts) != len(self.urls):
            raise BadRow("has the character U+FDD0, which stands for an image")
        with _DECODING:
            images = iter([ImageReader().load(url, self.pictures.__setitem__) for url in self.urls])
        return [
            message | {"images": [next(images) for _ in range(count)]} if count else message
            for message, count in zip(messages, counts, strict=True)
        ]

    def _mark(self, message: Message, part: dict[str, Any]) -> dict[str, str]:
        given = image if isinstance(image := part.get("image_url"), dict) else {"url": image}
        if message.get("role") not in ("user", "tool"):
            raise BadRow("only a message of the user or of a tool may have an image")
        if not (isinstance(url := given.get("url"), str) and url[:5].lower() == "data:"):
            raise BadRow(
                "this server fetches no URL and reads no file, so an image's `url` must hold its bytes, "
                "as in `data:image/png;base64,...`"
            )
        if given.get("detail") not in (None, "auto", "high"):
            raise BadRow("an image is shown at the model's own size, so its `detail` must be auto or high")
        if len(self.urls) == MOST_IMAGES:
            raise BadRow(f"has more than the limit of {MOST_IMAGES} images")
        self.urls.append(url)
        return {"type": "text", "text": IMAGE_MARK}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"
