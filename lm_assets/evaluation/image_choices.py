"""Asks a multiple-choice question about images. Only the chat template can place an image, so it is used."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lm_assets.data.images.collecting import ImageCollector
from lm_assets.data.images.rows import RowImages
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Record

if TYPE_CHECKING:
    from lm_assets.data.tokenizing.record_encoder import RecordEncoder


@dataclass(frozen=True)
class ImageChoices:
    encoder: "RecordEncoder"
    collector: ImageCollector

    def question(self, images: RowImages, text: str, choices: list[str], context: int) -> dict[str, Any]:
        """Its `prompt`, `images` and `asks`. Each choice is scored as the start of the reply."""
        images.attach(record := Record(messages=[{"role": "user", "content": text}]), self.collector.load)
        messages, lead = record.messages or [], self.encoder.conversations.template.lead
        prompt, start, media = self.encoder.prompt_with_media(messages, None, lead.rstrip(" "))
        segments = []
        for choice in choices:
            ending = self.encoder.prompt_with_media(messages, None, lead, choice)[1][len(start) :]
            if not 0 < len(ending) <= context - len(start):
                raise BadRow("is longer than the model's context, or has a choice with no token", "mend it")
            segments.append([start + ending, [0] * len(start) + [1] * len(ending)])
        asks = {"segments": segments, "media": [media] * len(segments)}
        return {"prompt": prompt, "images": [image.image for image in media], "asks": asks}
