"""Reads a built evaluation back, with no need of the recipe that made it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lm_assets.evaluation.review import Scored, asked_by, paired_difference, review
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.worker.job import QUESTIONS


@dataclass
class StoredEvaluation:
    store: Store
    result: Result
    model_folder: Path | None = None
    """Its tokenizer gives the text of rows that were stored as tokens."""

    @property
    def labels(self) -> list[str]:
        """The entries whose rows it has. That leaves out harness tasks, whose files have another form."""
        files = self.result.manifest["files"]
        return [label for label in self.result.metrics["results"] if f"{label}.jsonl" in files]

    def first_score(self, label: str) -> tuple[str, float]:
        name, score = next(iter(self.result.metrics["results"][label]["scores"].items()))
        return name, score["trained"]["value"]

    def review(self, label: str, other: "StoredEvaluation | None", limit: int) -> dict[str, Any]:
        """Against the entry of that name in `other`, or else against the base."""
        name, value = self.first_score(label)
        theirs = other.scored(label) if other else None
        score = "margin" if self._scoring(label) == ["preference"] else name
        overall = {"examples": self.result.metrics["results"][label]["examples"], name: value}
        about = {"name": label, "score": score, "overall": overall}
        return about | review(self.scored(label), theirs, limit, self.decode)

    def difference(self, label: str, other: "StoredEvaluation") -> dict[str, Any] | None:
        """How much higher its first score is than `other`'s, if any of their rows can be compared."""
        difference = paired_difference(self.scored(label), other.scored(label))
        return difference and {"score": self.first_score(label)[0]} | difference

    def comparison_key(self, label: str) -> str:
        """A hash that is equal for two entries if their scores can be compared, whatever the rows' order."""
        if label not in self.labels:
            base = self.store.manifest("predictions", self._parts(label)[0])
            return hash_value(base and base["inputs"]["task"])
        scored = self.scored(label)
        keys = (asked_by(scored.rows[0]) or "row", "choices", "reference", "images")
        return hash_value([scored.scoring, sorted(json.dumps([*map(row.get, keys)]) for row in scored.rows)])

    def _parts(self, label: str) -> list[str]:
        """The fingerprints of the base's predictions, the trained model's, and the questions."""
        return self.result.manifest["inputs"]["predictions"][label]

    def _scoring(self, label: str) -> list[Any]:
        if scoring := self.result.manifest["inputs"].get("scoring", {}).get(label):
            return scoring
        asked = self.store.manifest("questions", self._parts(label)[2])
        return [asked["settings"].get("evaluation.metric", "loss") if asked else self.first_score(label)[0]]

    def scored(self, label: str) -> Scored:
        rows = json_lines(self.result.path / f"{label}.jsonl")
        if "prompt" not in rows[0] and (asked := self.store.find("questions", self._parts(label)[2])):
            for row, question in zip(rows, json_lines(asked.path / QUESTIONS), strict=True):
                row["asks"] = question["asks"]
        return Scored(rows, self._scoring(label))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        path = self.model_folder and self.model_folder / "tokenizer.json"
        return Tokenizer.from_file(str(path)) if path and path.exists() else None

    def decode(self, ids: list[int]) -> str | None:
        return self._tokenizer.decode(ids) if self._tokenizer else None


def json_lines(path: Path) -> list[Any]:
    with path.open() as lines:
        return list(map(json.loads, lines))
