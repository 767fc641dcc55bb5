"""Times how long Chromium takes to open a report with many answers. It fails above two seconds."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from scratch import project

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_assets_tests import tiny
from lm_assets_tests.defs.ui import chromium
from lm_assets_tests.project import ORDERS

LIMIT, LABELS = 2.0, 77
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def labelled_rows(count: int, draw: random.Random) -> str:
    rows = (
        {"text": f"{label} {draw.choice(ORDERS)['prompt']} {draw.random()}", "label": f"L{label}"}
        for label in draw.choices(range(LABELS), k=count)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_report(answers: int, folder: Path) -> Path:
    """Of a tiny model that has labelled that many rows, as has its base."""
    model, draw, path = tiny.save(folder / "model"), random.Random(0), folder / "report.html"
    sections = {"output": {"labels": True}, "train": {"steps": 50}, "evaluation": [{"source": "test.jsonl"}]}
    with project({"sources": ["train.jsonl"]}, model={"name": str(model)}, **sections) as made:
        for name, count in (("train", 1000), ("test", answers)):
            (made.root / f"{name}.jsonl").write_text(labelled_rows(count, draw))
        made.run("lm-assets", "build", "evaluation")
        started = time.perf_counter()
        made.run("lm-assets", "report", "default", "--output", str(path))
    print(f"Written in {time.perf_counter() - started:.1f} s: {path.stat().st_size / 1e6:.1f} MB.")
    return path


def seconds_to_open(browser: Any, path: Path, width: int) -> float:
    """From asking for the file until its matrix and its first answers are painted."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page, started = context.new_page(), time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector(".answers .card")
        page.wait_for_selector(".cells button")
        page.evaluate(PAINTED)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=5)
    options, medians = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        path = write_report(options.answers, Path(scratch))
        with chromium() as browser:
            for width in (1440, 390):
                runs = [seconds_to_open(browser, path, width) for _ in range(options.runs)]
                medians.append(median(runs))
                print(f"{width} px: median {medians[-1]:.2f} s, slowest {max(runs):.2f} s.")
    sys.exit(max(medians) > LIMIT)


if __name__ == "__main__":
    main()
