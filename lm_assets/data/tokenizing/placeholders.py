"""Writes out each image's placeholders where the chat template has put its marker."""

from itertools import accumulate

from lm_assets.data.images.processor import ImageProcessor
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import ImageInfo, Message, images_of
from lm_assets.data.tokenizing.conversation_layout import Target
from lm_assets.data.tokenizing.targets import subtract


def with_placeholders(
    processor: ImageProcessor, messages: list[Message], sequences: list[Target]
) -> list[tuple[Target, list[ImageInfo]]]:
    """Each of a conversation's sequences with its images written out, and those images.

    A sequence is the conversation up to some reply, so it has the first few of them.
    """
    images = images_of(messages)
    replies = [
        at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)
    ]
    needed = images_of(messages[: replies[-1]]) if replies and sequences[-1][1] else images
    if sequences[-1][0].count(processor.marker) < len(needed):
        raise BadRow(
            "the chat template leaves out its images", "use the model's own template, or a chat model's"
        )
    return [_expanded(processor, sequence, images) for sequence in sequences]


def _expanded(
    processor: ImageProcessor, sequence: Target, images: list[ImageInfo]
) -> tuple[Target, list[ImageInfo]]:
    (text, spans), marker = sequence, processor.marker
    *before, last = pieces = text.split(marker)
    if len(before) > len(images) or any(processor.placeholder in piece for piece in pieces):
        raise BadRow(
            "spells one of the model's tokens for images, with no image for it",
            "remove it, or set `data.special_tokens: auto`",
        )
    images = images[: len(before)]
    expansions = [processor.expansion(image) for image in images]
    joined = [piece + expansion for piece, expansion in zip(before, expansions, strict=True)]
    old_ends, new_ends = accumulate(len(piece + marker) for piece in before), [*accumulate(map(len, joined))]
    shifts = [(old, new - old) for old, new in zip(old_ends, new_ends, strict=True)]

    def moved(offset: int) -> int:
        return offset + next((shift for end, shift in reversed(shifts) if end <= offset), 0)

    holes = [(end - len(expansion), end) for end, expansion in zip(new_ends, expansions, strict=True)]
    targets = subtract([(moved(start), moved(end)) for start, end in spans], holes)
    return ("".join(joined) + last, list(targets)), images
