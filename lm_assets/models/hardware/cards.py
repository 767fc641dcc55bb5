"""The GPUs that `plan --gpu` knows, by their makers' figures."""

import re
from typing import NamedTuple

from lm_assets.errors import UserError


class Card(NamedTuple):
    memory_gb: int
    teraflops: int
    """Of dense matrix products in 16 bits, with sums in fp32."""
    precision: str = "bf16"
    """What `train.precision: auto` is on it."""


CARDS = {
    "t4": Card(16, 65, "fp16"),
    "v100": Card(16, 125, "fp16"),
    "v100-32gb": Card(32, 125, "fp16"),
    "l4": Card(24, 121),
    "a10": Card(24, 125),
    "rtx3060": Card(12, 25),
    "rtx3090": Card(24, 71),
    "rtx4080": Card(16, 97),
    "rtx4090": Card(24, 165),
    "rtx5090": Card(32, 209),
    "a6000": Card(48, 155),
    "l40s": Card(48, 362),
    "a100-40gb": Card(40, 312),
    "a100": Card(80, 312),
    "h100": Card(80, 989),
    "h200": Card(141, 989),
    "b200": Card(180, 2250),
}


def parse_cards(written: str) -> tuple[Card, int | None]:
    """Reads `NAME` or `NAME:COUNT`, in which a name may be spelt as on the box: `NVIDIA RTX 4090`."""
    name, colon, count = written.partition(":")
    spellings = {
        _plain(key) + size: card for key, card in CARDS.items() for size in ("", f"{card.memory_gb}gb")
    }
    if not (card := spellings.get(_plain(name))):
        raise UserError(
            f"--gpu: there is no `{name[:40]}`; name one of {', '.join(CARDS)}. For another card, name a "
            "larger one, and add `--set train.memory_gb=N`."
        )
    if colon and not re.fullmatch(r"[1-9][0-9]{0,4}", count.strip()):
        raise UserError(f"--gpu: the count must be from 1 to 99999, as in `{name}:8`.")
    return card, int(count) if colon else None


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
