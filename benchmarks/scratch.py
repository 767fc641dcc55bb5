"""A throwaway project, driven through the commands that users run."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
MODEL = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class Project:
    root: Path

    def run(self, program: str, *arguments: str) -> str:
        command = [BIN / program, *arguments]
        return subprocess.run(command, cwd=self.root, check=True, stdout=subprocess.PIPE, text=True).stdout

    def build(self, asset: str) -> float:
        """The seconds that the whole command takes."""
        started = time.perf_counter()
        self.run("dagster", "asset", "materialize", "--select", asset)
        return time.perf_counter() - started

    def metrics(self, asset: str) -> dict[str, Any]:
        return json.loads((self.root / "outputs/default" / asset / "manifest.json").read_text())["metrics"]

    def rows(self, count: int | None = None, split: str = "train") -> list[dict[str, list[int]]]:
        """Examples in the form that transformers trains on."""
        printed = map(json.loads, self.run("lm-assets", "inspect", "--json").splitlines())
        pairs = [(row["input_ids"], row["loss_mask"]) for row in printed if row["split"] == split]
        return [
            {"input_ids": ids, "labels": [token if on else -100 for token, on in zip(ids, mask, strict=True)]}
            for ids, mask in pairs[:count]
        ]

    def blocks(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = [token for row in self.rows() for token in row["input_ids"]]
        blocks = [tokens[start : start + length] for start in range(0, count * length, length)]
        return [{"input_ids": block, "labels": block} for block in blocks]


@contextmanager
def project(data: dict[str, Any], **sections: Any) -> Iterator[Project]:
    with tempfile.TemporaryDirectory() as scratch:
        made = Project(Path(scratch))
        made.run("lm-assets", "init")
        recipe = {"model": {"name": MODEL}, "data": data, **sections}
        (made.root / "recipes/default.yaml").write_text(json.dumps(recipe))
        yield made
