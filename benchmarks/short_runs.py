"""Short adapter runs on three public sets, in a project that is kept, so that a stopped benchmark resumes."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_assets import api
from lm_assets.assets.kinds import open_graph
from lm_assets.data.parallel import cores
from lm_assets.engine.node import Pending
from lm_assets.store.hashing import hash_value
from lm_assets.store.shared import open_store

STEPS, BATCH = 50, 8
# Rows are kept short, so that a run takes minutes on one core.
SETS: dict[str, dict[str, Any]] = {
    "gsm8k": {"max_length": 128, "overlong": "drop"},
    "self_instruct": {"max_length": 160},
    "wikitext2": {"max_length": 64},
}


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("project", type=Path, help="a folder for the runs; those in it are not repeated")
    parser.add_argument("--report", action="store_true", help="print the table of the runs so far")
    return parser


def write_sets(data: Path, project: Path) -> None:
    """No row that is validated on here had a part in choosing a setting."""

    def lines(name: str, count: int) -> str:
        return "".join((data / name).read_text().splitlines(keepends=True)[:count])

    tasks = [
        json.dumps(row) + "\n" for row in json.loads((data / "self_instruct/alpaca_format.json").read_text())
    ]
    files = {
        "gsm8k/train/rows.jsonl": lines("gsm8k/train.jsonl", 4000),
        "gsm8k/held_out/rows.jsonl": lines("gsm8k/test.jsonl", 300),
        "self_instruct/train/rows.jsonl": "".join(row for at, row in enumerate(tasks) if at % 6),
        "self_instruct/held_out/rows.jsonl": "".join(tasks[::6]),
        "wikitext2/train/text.txt": lines("wikitext2/valid.txt", 4000),
        "wikitext2/held_out/text.txt": lines("wikitext2/test.txt", 100),
    }
    for name, text in files.items():
        if not (path := project / "data" / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    (project / "recipes").mkdir(exist_ok=True)


@dataclass
class Run:
    project: Path
    name: str

    @classmethod
    def of(cls, project: Path, model: str, dataset: str, settings: dict[str, Any], **train: Any) -> "Run":
        """Writes the run's recipe. Runs with one seed see the same rows in the same order."""
        data = {"sources": [f"data/{dataset}/train"], "validation": [f"data/{dataset}/held_out"]}
        train = {"steps": STEPS, "batch_size": BATCH} | settings.get("train", {}) | train
        base = {"name": model} | settings.get("model", {})
        recipe = settings | {"model": base, "data": data | SETS[dataset], "train": train}
        name = f"{dataset}_{hash_value(recipe)[:8]}"
        (project / f"recipes/{name}.yaml").write_text(json.dumps(recipe))
        return cls(project, name)

    @property
    def metrics(self) -> dict[str, Any] | None:
        """None unless it is built and current."""
        try:
            result = open_graph(open_store(self.project.resolve()), self.name).node("lora_adapter").stored()
        except Pending:
            return None
        return result and result.metrics


def build_all(runs: list[Run]) -> None:
    """One on each core, which is a little faster than one on all."""

    def build(run: Run) -> None:
        command = [sys.executable, __file__, str(run.project), run.name]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr)

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(build, [run for run in runs if not run.metrics]))


if __name__ == "__main__":
    api.build(recipe=sys.argv[2], project=sys.argv[1])
