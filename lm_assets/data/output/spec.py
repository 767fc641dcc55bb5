"""What a model's answers must be, as it is saved beside the model."""

import json
import math
import unicodedata
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.store.versioned_json import read_document, stamped

OUTPUT_FORMAT = "output_format.json"
MAX_LABELS, MAX_LABEL_CHARACTERS = 10_000, 200

_LEAST_PROBABILITY = 1e-7
"""In fp32, a probability nearer than this to 1 is rounding."""


def label_key(label: str) -> str:
    """Equal for two spellings of a label that differ only in case and white space."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())


def log_odds(log_probability: float) -> float:
    probability = min(max(math.exp(log_probability), _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
    return math.log(probability / (1 - probability))


class Calibration(NamedTuple):
    """Platt scaling, which turns a model's probability of its label into the chance that it is right."""

    slope: float = 1.0
    intercept: float = 0.0
    rows: int = 0
    """The validation rows that it was fitted on."""

    def confidence(self, log_probability: float) -> float:
        return (1 + math.tanh((self.slope * log_odds(log_probability) + self.intercept) / 2)) / 2


@dataclass(frozen=True)
class OutputSpec:
    labels: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    tool_calls: bool = False
    """Calls are held to their tools' parameters, whether or not a tool says `strict`."""
    reasoning: bool = False
    """Training replies think before they answer, so a thought may come first."""
    calibration: Calibration = Calibration()

    @classmethod
    def read(cls, folder: Path) -> "OutputSpec | None":
        if not (stored := read_document(folder / OUTPUT_FORMAT)):
            return None
        flags, calibration = (stored["tool_calls"], stored["reasoning"]), Calibration(**stored["calibration"])
        return cls(tuple(stored["labels"]), stored["schema"], *flags, calibration)

    def write(self, folder: Path) -> None:
        """Keys are not sorted, since a schema's order is the order in which an answer's fields come."""
        stored = stamped(asdict(self) | {"calibration": self.calibration._asdict()})
        (folder / OUTPUT_FORMAT).write_text(json.dumps(stored, indent=2) + "\n")

    @property
    def identity(self) -> str:
        """All that decides which tokens may be written, for the key of a cached answer."""
        return json.dumps([self.labels, self.schema, self.tool_calls, self.reasoning])

    def label_of(self, text: str) -> str | None:
        """The label that this text spells, in any letter case."""
        return text.strip() if text.strip() in self._exact else self._by_key.get(label_key(text))

    @cached_property
    def _exact(self) -> frozenset[str]:
        return frozenset(self.labels)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {label_key(label): label for label in self.labels}
