"""`learning_rate: auto` against a grid of rates, with the other defaults."""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

from scratch import Project
from short_runs import SETS, STEPS, Run, arguments, build_all, write_sets

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
GRID = (2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3)


def run_of(options: argparse.Namespace, project: Path, model: str, rate: float | str) -> Run:
    settings = {"model": {"quantize": "4bit"}} if options.qlora else {}
    return Run.of(project, model, options.set, settings, learning_rate=rate, steps=options.steps)


def timed(options: argparse.Namespace, model: str, rate: float | str) -> tuple[float, float]:
    """The seconds that training takes in a new project, after its data and SVD pass, and the rate it had."""
    with tempfile.TemporaryDirectory() as scratch:
        made = Project(Path(scratch))
        write_sets(options.data, made.root)
        run = run_of(options, made.root, model, rate)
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
    parser.add_argument("--grid", nargs="*", type=float, default=GRID)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--qlora", action="store_true", help="hold the base in 4 bits")
    parser.add_argument("--cost", action="store_true", help="time `auto` against its rate given as a number")
    options = parser.parse_args()
    if options.cost:
        print_costs(options)
        return
    write_sets(options.data, options.project)
    rates = ["auto", *options.grid]
    runs = {
        (model, rate): run_of(options, options.project, model, rate)
        for rate, model in product(rates, options.models)
    }
    if not options.report:
        build_all(list(runs.values()))
    print(f"| Model | {' | '.join(map(str, rates))} | `auto` chose |\n|{'-|' * (len(rates) + 2)}")
    for model in options.models:
        found = [runs[model, rate].metrics for rate in rates]
        losses = " | ".join(f"{own['val_loss']:.4f}" if own else "" for own in found)
        print(f"| {model} | {losses} | {found[0]['learning_rate'] if found[0] else ''} |")


if __name__ == "__main__":
    main()
