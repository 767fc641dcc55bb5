"""`learning_rate: auto` against a grid of five rates, with version 2's other defaults."""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

from scratch import Project
from short_runs import SETS, Run, arguments, build_all, write_sets

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
RATES = ("auto", 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3)


def timed(options: argparse.Namespace, model: str, rate: float | str) -> tuple[float, float]:
    """The seconds that training takes in a new project, after its data and SVD pass, and the rate it had."""
    with tempfile.TemporaryDirectory() as scratch:
        made = Project(Path(scratch))
        write_sets(options.data, made.root)
        run = Run.of(made.root, model, options.set, {"version": 2}, learning_rate=rate)
        made.run("lm-assets", "build", "svd_checkpoint", "--recipe", run.name)
        started = time.perf_counter()
        made.run("lm-assets", "build", "--recipe", run.name)
        return time.perf_counter() - started, run.metrics.get("learning_rate", rate)


def print_costs(options: argparse.Namespace) -> None:
    print("| Model | Seconds with `auto` | With its rate given | More time |\n|-|-|-|-|")
    for model in options.models:
        choosing, rate = timed(options, model, "auto")
        given, _ = timed(options, model, rate)
        print(f"| {model} | {choosing:.1f} | {given:.1f} | {choosing / given - 1:.0%} |", flush=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--set", choices=SETS, default="wikitext2")
    parser.add_argument("--cost", action="store_true", help="time `auto` against its rate given as a number")
    options = parser.parse_args()
    if options.cost:
        print_costs(options)
        return
    write_sets(options.data, options.project)
    runs = {
        (model, rate): Run.of(options.project, model, options.set, {"version": 2}, learning_rate=rate)
        for rate, model in product(RATES, options.models)
    }
    if not options.report:
        build_all(list(runs.values()))
    print(f"| Model | {' | '.join(map(str, RATES))} | `auto` chose |\n|{'-|' * (len(RATES) + 2)}")
    for model in options.models:
        found = [runs[model, rate].metrics for rate in RATES]
        losses = " | ".join(f"{own['val_loss']:.4f}" if own else "" for own in found)
        print(f"| {model} | {losses} | {found[0]['learning_rate'] if found[0] else ''} |")


if __name__ == "__main__":
    main()
