"""Times a first build of a tiny model, through `evaluation`."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from scratch import project

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_assets_tests import tiny

# Four jobs: EVA's pass, two steps, and a loss for the model and for its base.
DATA = {"sources": ["bundled:orders.jsonl"], "validation": 16}
SECTIONS = {"train": {"steps": 2, "batch_size": 4}, "evaluation": [{"metric": "loss"}]}


def first_build(model: Path) -> float:
    """The seconds of the whole command in a new project."""
    with project(DATA, model={"name": str(model)}, **SECTIONS) as made:
        return made.build("evaluation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save(Path(scratch))
        runs = [first_build(model) for _ in range(options.runs)]
    print(f"Median: {median(runs):.1f} s. Each run: {', '.join(f'{seconds:.1f}' for seconds in runs)}.")


if __name__ == "__main__":
    main()
