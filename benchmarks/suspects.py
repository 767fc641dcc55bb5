"""How many flipped BANKING77 labels `suspects` finds. With --cost, what keeping the rows' losses costs."""

import argparse
import csv
import json
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from scratch import MODEL

from lm_assets import api
from lm_assets.registry.opening import open_project
from lm_assets.reports.suspects import answered_rows, ranked_rows

LABELS, ROWS_EACH = 12, 30
BATCH, STEPS, ROW_TOKENS, ROW_TARGETS = 16, 10, 30, 8


def write_rows(data: Path, path: Path, seed: int) -> set[int]:
    """Returns the numbers of the rows whose label was changed to another at random."""
    chance = random.Random(seed)
    with (data / "banking77/train.csv").open(newline="") as file:
        every = list(csv.DictReader(file))
    labels = chance.sample(sorted({row["category"] for row in every}), LABELS)
    groups = ([row for row in every if row["category"] == label] for label in labels)
    rows = [row for group in groups for row in chance.sample(group, ROWS_EACH)]
    chance.shuffle(rows)
    flipped = chance.sample(range(len(rows)), len(rows) // 10)
    for at in flipped:
        rows[at]["category"] = chance.choice([label for label in labels if label != rows[at]["category"]])
    lines = (json.dumps({"prompt": row["text"], "completion": row["category"]}) + "\n" for row in rows)
    path.write_text("".join(lines))
    return {at + 1 for at in flipped}


def found(data: Path, project: Path, model: str, seed: int, epochs: int) -> list[int]:
    """How many flipped rows were trained on, and how many lead the suspects, by losses alone and in full."""
    for folder in ("data", "recipes"):
        (project / folder).mkdir(parents=True, exist_ok=True)
    flipped = write_rows(data, project / f"data/{seed}.jsonl", seed)
    recipe = {"model": {"name": model}, "data": {"sources": [f"data/{seed}.jsonl"]}}
    recipe |= {"output": {"labels": True}, "train": {"epochs": epochs, "seed": seed}}
    (project / f"recipes/seed{seed}.yaml").write_text(json.dumps(recipe))
    trained = api.build(recipe=f"seed{seed}", project=project)
    store = open_project(project)
    rankings = ranked_rows(store, trained, None), answered_rows(store, trained, None, 0)
    count = sum(line["row"] in flipped for line in rankings[0])
    return [count, *(sum(line["row"] in flipped for line in lines[:count]) for lines in rankings)]


def cost(model: str) -> None:
    """Times the calls that keep the losses in a run, with one write of them. Then trains without them."""
    from contender import our_network, our_run

    from lm_assets.data.dataset.index import Segment
    from lm_assets.models.hardware.precision import resolve_precision
    from lm_assets.training.checkpoint.row_losses import RowLossLog, Visits
    from lm_assets.training.example_losses import ExampleLosses
    from lm_assets.training.objectives.cross_entropy import CrossEntropy

    class WithoutRowLosses(CrossEntropy):
        def step(self, *arguments: Any) -> Any:
            return replace(super().step(*arguments), example_losses=None)

    def seconds_a_step(objective: CrossEntropy) -> float:
        clock, _ = our_run(work, our_network(work, ROW_TOKENS), rows, Path(scratch), objective)
        return float(np.diff(clock.marks[1:]).mean())

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    ids = np.random.default_rng(0).integers(10, 300, (STEPS * BATCH, ROW_TOKENS))
    rows = [[Segment(row, np.arange(ROW_TOKENS) >= ROW_TOKENS - ROW_TARGETS)] for row in ids]
    work = {"model": model, "trainer": "lm_assets", "lora": True, "precision": resolve_precision("auto")}
    work, spent = work | {"rows": rows, "batch": BATCH, "rate": 1e-4}, []
    with tempfile.TemporaryDirectory() as scratch:
        with ExitStack() as patches:
            for name in ("__init__", "set_targets", "by_example"):
                patches.enter_context(patch.object(ExampleLosses, name, timed(getattr(ExampleLosses, name))))
            keeping = seconds_a_step(CrossEntropy())
        timed(RowLossLog(Path(scratch), None).add)(STEPS, Visits(0, np.ones(STEPS * BATCH)))
        without = seconds_a_step(WithoutRowLosses())
    each = sum(spent) / STEPS
    print(f"A step of {BATCH} rows takes {keeping:.4f} s, and {without:.4f} s without the rows' losses.")
    print(f"The calls that keep them take {each * 1000:.2f} ms a step, which is {each / keeping:.3%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder that holds banking77/")
    parser.add_argument("project", type=Path, nargs="?", help="for the runs; those in it are not repeated")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--cost", action="store_true", help="needs no data")
    options = parser.parse_args()
    if options.cost:
        return cost(options.model)
    if not options.project:
        parser.error("name the data and a project folder, or add --cost")
    results = [found(options.data, options.project, options.model, s, options.epochs) for s in options.seeds]
    print("| Seed | Flipped rows | Found by the losses | With the neighbours |\n|-|-|-|-|")
    for seed, (flipped, *counts) in zip(options.seeds, results, strict=True):
        print(f"| {seed} | {flipped} | " + " | ".join(f"{n} ({n / flipped:.0%})" for n in counts) + " |")


if __name__ == "__main__":
    main()
