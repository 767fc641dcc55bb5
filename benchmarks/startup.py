"""Times a first build of a tiny model, through `evaluation`, beside another checkout of lm_assets."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from scratch import project

HERE = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(HERE))

from lm_assets_tests import tiny  # noqa: E402

# Four jobs: EVA's pass, two steps, and a loss for the model and for its base.
DATA = {"sources": ["bundled:orders.jsonl"], "validation": 16}
SECTIONS = {"train": {"steps": 2, "batch_size": 4}, "evaluation": [{"metric": "loss"}]}


def first_build(checkout: Path, model: Path) -> float:
    """The seconds of the whole command in a new project."""
    os.environ["PYTHONPATH"] = str(checkout.resolve())
    with project(DATA, model={"name": str(model)}, **SECTIONS) as made:
        return made.build("evaluation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, such as one of a696519")
    parser.add_argument("--runs", type=int, default=3, help="of each checkout, taken in turn")
    options = parser.parse_args()
    checkouts = [HERE, options.against] if options.against else [HERE]
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save(Path(scratch))
        runs = [[first_build(checkout, model) for checkout in checkouts] for _ in range(options.runs)]
    print("| Checkout | Median seconds | Each run |")
    medians = []
    for checkout, own in zip(checkouts, zip(*runs, strict=True), strict=True):
        medians.append(median(own))
        each = ", ".join(f"{seconds:.1f}" for seconds in own)
        print(f"| {checkout} | {medians[-1]:.1f} | {each} |")
    if options.against:
        print(f"This checkout takes {medians[0] / medians[1]:.0%} of the other's time.")


if __name__ == "__main__":
    main()
