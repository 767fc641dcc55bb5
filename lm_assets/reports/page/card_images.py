"""Chooses the thumbnails that a report holds, so that its size is bounded."""

from collections.abc import Iterable, Mapping
from itertools import islice

from lm_assets.reports.page.cards import Card
from lm_assets.reports.thumbnails import IN_A_ROW, thumbnail_url

MOST_THUMBNAILS = 500


def card_thumbnails(
    leading: Iterable[Card], scored: Iterable[Card], pictures: Mapping[str, bytes]
) -> dict[str, str]:
    """Data URLs by SHA-256. After the `leading` cards come those that were answered wrongly."""
    cards = [
        *leading,
        *sorted((card for card in scored if "images" in card), key=_wrong_answers, reverse=True),
    ]
    wanted = dict.fromkeys(image for card in cards for image in card.get("images", ())[:IN_A_ROW])
    kept = islice((image for image in wanted if image in pictures), MOST_THUMBNAILS)
    return {image: thumbnail_url(pictures[image]) for image in kept}


def _wrong_answers(card: Card) -> list[bool]:
    """Which answers are wrong, starting from the last model's, so that the base's count least."""
    return [bool(answer and answer.get("right") is False) for answer in reversed(card["answers"])]
