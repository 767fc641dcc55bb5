"""Compares training settings on a part of BANKING77's training file. The test file is never read.

Every setting is scored on the same held-out rows, so `compare` gives a paired interval for its difference.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

from scratch import MODEL, Project

SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "rank_64": {"adapter": {"rank": 64, "alpha": 64}},
    "weight_decay": {"train": {"weight_decay": 1.0}},
    "dropout": {"adapter": {"dropout": 0.1}},
    "half_rate": {"train": {"learning_rate": 5e-4}},
    "double_rate": {"train": {"learning_rate": 2e-3}},
}


def write_split(source: Path, folder: Path, trained: int, held_out: int) -> None:
    with source.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    random.Random(0).shuffle(rows)
    for name, part in {"held_out": rows[:held_out], "part": rows[held_out : held_out + trained]}.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--project", type=Path, required=True, help="a folder, which keeps what is built")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--held-out", type=int, default=1000)
    options = parser.parse_args()
    project = Project(options.project)
    project.root.mkdir(parents=True, exist_ok=True)
    project.run("lm-assets", "init")
    write_split(options.data / "banking77/train.csv", project.root, options.rows, options.held_out)
    common = {
        "model": {"name": MODEL},
        "data": {"sources": ["part.csv"], "validation": 0},
        "output": {"labels": True},
        "train": {"epochs": 3},
        "evaluation": [{"source": "held_out.csv"}],
    }
    (project.root / "recipes/common.yaml").write_text(json.dumps(common))
    for name in options.settings:
        (project.root / f"recipes/{name}.yaml").write_text(json.dumps({"extends": "common"} | SETTINGS[name]))
        print(project.run("lm-assets", "build", f"{name}/evaluation"), flush=True)
    print(project.run("lm-assets", "compare", *options.settings))


if __name__ == "__main__":
    main()
