"""What a worker is asked to do, resolved down to folders and numbers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_assets.data.index import Examples
from lm_assets.data.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.recipe.schema import Adapter, Model, Tracking, Train

QUESTIONS, PREDICTIONS = "questions.jsonl", "predictions.jsonl"


@dataclass(frozen=True)
class TrainingSet:
    folder: str
    shards: list[str]
    max_length: int
    attention: str
    tokens: int
    conversations: bool

    def examples(self, split: str) -> Examples:
        return Examples(
            Path(self.folder), list(map(Path, self.shards)), split, self.max_length, self.attention
        )


@dataclass(frozen=True)
class Job:
    task: str
    output: str
    model: Model
    train: Train
    adapter: Adapter | None
    tokenizer: TokenizerSetup
    folders: dict[str, str]
    """What the task reads, by name, such as `base` and `tokenizer`."""
    data: TrainingSet | None = None
    tracking: Tracking = field(default_factory=Tracking)
    name: str = ""
    base_name: str = ""
    base_revision: str | None = None
    run_url: str | None = None
    """Where checkpoints go, if not into the folder `run`."""
    baseline: dict[str, Any] | None = None
    """The base's validation loss and held-out answer, where another run has found them."""
    options: dict[str, Any] = field(default_factory=dict)
    """What only this task needs."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Job":
        sections: dict[str, Any] = {
            "model": Model.from_json(values["model"]),
            "train": Train.from_json(values["train"]),
            "adapter": values["adapter"] and Adapter.from_json(values["adapter"]),
            "tracking": Tracking.from_json(values["tracking"]),
            "tokenizer": TokenizerSetup(**values["tokenizer"]),
            "data": values["data"] and TrainingSet(**values["data"]),
        }
        return cls(**values | sections)

    def folder(self, name: str) -> Path:
        return Path(self.folders[name])

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self.folder("tokenizer"), self.tokenizer)
