"""Times a sweep of 16 variants, once whole and once with `halving`, each in a new project."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from scratch import MODEL, project

RANKS = [4, 8, 16, 32]


def measured(options: argparse.Namespace, halving: bool) -> dict[str, Any]:
    """The time is the whole command's: its start, the data, any SVD pass and every validation."""
    data = {"sources": [str(options.data.resolve())], "validation": options.validation}
    data |= {"max_length": options.max_length, "overlong": "drop"}
    sweep = {"train.learning_rate": options.rates, "adapter.rank": RANKS}
    model = {"name": str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model}
    train = {"steps": options.steps, "batch_size": options.batch_size, "seed": options.seed}
    with project(data, model=model, train=train, sweep=sweep, halving=halving) as made:
        started = time.perf_counter()
        table = made.run("lm-assets", "build")
        seconds, metrics = time.perf_counter() - started, made.metrics("sweep")
    print(table, file=sys.stderr, flush=True)
    fates = metrics.get("fates", {}).values()
    steps = sum(fate["step"] for fate in fates) if halving else metrics["variants"] * options.steps
    return {"seconds": seconds, "steps": steps, **metrics["winner"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of rows, such as GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL, help="a Hub id that has been downloaded, or a folder")
    parser.add_argument("--rates", type=float, nargs=4, default=[5e-4, 1e-3, 2e-3, 4e-3])
    parser.add_argument("--max-length", type=int, default=512, help="longer rows are left out")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--validation", type=int, default=64, help="the rows that are held out")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    halved, whole = (measured(options, halving) for halving in (True, False))
    print("| Sweep | Seconds | Steps | Winner | Its validation loss |")
    for name, own in (("Whole", whole), ("With halving", halved)):
        print(f"| {name} | {own['seconds']:.1f} | {own['steps']} | {own['recipe']} | {own['score']:.4f} |")
    print(
        f"Halving takes {halved['seconds'] / whole['seconds']:.0%} of the time, and its winner's loss is "
        f"{halved['score'] - whole['score']:.4f} higher."
    )


if __name__ == "__main__":
    main()
