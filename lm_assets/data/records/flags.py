"""The fields that say what is to be learned, in their usual spellings."""

import re
from typing import Any

from lm_assets.data.limits import BadRow

TURN_FLAGS = (
    *("weight", "train", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("training", "trainable", "train_on", "compute_loss", "learn"),
)
_INVERTED = ("masked", "mask")
THUMBS = (
    *("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "desirable", "is_desirable"),
    *("feedback", "weight", "train"),
)
ROW_WEIGHTS = ("loss_weight", "sample_weight", "loss_scale")
WEIGHTS = ("weight", "train", *ROW_WEIGHTS)
"""Row fields that say whether to use a row, and not whether its answer is good."""
MEDIA = tuple(
    f"{kind}{ending}"
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path")
)
_MEDIA_FILES = re.compile(r"(\w+_)?file_names?|img|picture|photo")
_IMAGE_ENDING = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?)\b", re.I)
_MEDIA_ENDING = re.compile(
    rf"{_IMAGE_ENDING.pattern}|\.(wav|mp3|flac|ogg|opus|m4a|mp4|webm|mov|avi|mkv)\b", re.I
)
REASONING = (
    *("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "reasoning_trace"),
    *("chain_of_thought", "cot", "complex_cot"),
)
ON_A_TURN = frozenset((*TURN_FLAGS, *_INVERTED, *MEDIA, *REASONING, "train_detail", "refusal"))

_YES = ("1", "1.0", "true", "yes", "up", "thumbs_up", "thumbs up", "desirable", "👍")
_NO = ("0", "0.0", "false", "no", "down", "thumbs_down", "thumbs down", "undesirable", "👎", "-1")


class LeftOut(Exception):
    """A valid row that its label or weight excludes from training."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.field = field


def may_name_media(name: str) -> bool:
    return name in MEDIA or bool(_MEDIA_FILES.fullmatch(name))


def names_media(name: str, value: Any) -> bool:
    """For a field that `may_name_media`. `datasets` pairs a folder's pictures with rows by `file_name`."""
    if name in MEDIA or isinstance(value, dict | bytes):
        return value not in (None, "", "[]", [], {})
    return bool(_MEDIA_ENDING.search(str(value)))


def names_image(name: str, value: Any) -> bool:
    if not (may_name_media(name) and names_media(name, value)) or name.startswith(("video", "audio")):
        return False
    return name in MEDIA or isinstance(value, dict | bytes) or bool(_IMAGE_ENDING.search(str(value)))


def yes_or_no(value: Any) -> bool | None:
    written = str(value).strip().lower()
    return True if written in _YES else False if written in _NO else None


def is_trained(fields: dict[str, Any], where: str) -> bool | None:
    """Whether the flags of a message or a part say to train on it. None if it has no flag."""
    decisions = set()
    for key in (*TURN_FLAGS, *_INVERTED):
        if (value := fields.get(key)) not in (None, ""):
            if (flag := yes_or_no(value)) is None:
                raise BadRow(f"{where} has the {key} {str(value)[:40]}", "use 1 to train on it, or 0 not to")
            decisions.add(flag != (key in _INVERTED))
    if len(decisions) > 1:
        raise BadRow(f"{where} has flags that disagree on whether to train on it", "keep one")
    return decisions.pop() if decisions else None


def untrained_spans(detail: Any, length: int, where: str) -> list[list[int]]:
    """The spans that axolotl's `train_detail` does not list as trained. Its end offsets are inclusive."""
    try:
        trained = sorted(
            (int(span["begin_offset"]), int(span["end_offset"]) + 1)
            for span in detail
            if is_trained(span, where)
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadRow(
            f"{where} has a `train_detail` without `begin_offset`, `end_offset` and `train`"
        ) from None
    spans, at = [], 0
    for start, end in [*trained, (length, length)]:
        spans += [[at, min(start, length)]] if at < min(start, length) else []
        at = max(at, end)
    return spans
