"""Builds training_set from JSONL files of growing size, and prints the time and the peak memory."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
MODEL = "HuggingFaceTB/SmolLM2-135M"


def write_rows(gsm8k: Path, shape: str, megabytes: int, path: Path) -> None:
    """GSM8K over and over, numbered so that no two rows are equal."""
    with path.open("w") as file:
        for number, row in enumerate(cycle(map(json.loads, gsm8k.read_text().splitlines()))):
            row = row | {"question": f"Problem {number}. {row['question']}"}
            file.write(json.dumps(row if shape == "chat" else {"text": "\n".join(row.values())}) + "\n")
            if number % 1000 == 0 and file.tell() > megabytes * 1e6:
                return


def measure(project: Path) -> tuple[float, float]:
    """Seconds, and the highest sum of resident memory over the command's processes, in GB."""
    started, peak = time.perf_counter(), 0
    command = psutil.Popen(
        [BIN / "dagster", "asset", "materialize", "--select", "training_set"], cwd=project, stdout=sys.stderr
    )
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            processes = [command, *command.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        time.sleep(0.1)
    if command.returncode:
        raise SystemExit(command.returncode)
    return time.perf_counter() - started, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--shape", choices=["text", "chat"], default="text")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300, 1000])
    options = parser.parse_args()
    print("| MB | Rows | Tokens | Seconds | Peak GB |")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            project = Path(scratch)
            subprocess.run([BIN / "lm-assets", "init", project], check=True, stdout=subprocess.DEVNULL)
            write_rows(options.gsm8k, options.shape, megabytes, project / "rows.jsonl")
            recipe = {"model": {"name": MODEL}, "data": {"sources": ["rows.jsonl"]}}
            (project / "recipes/default.yaml").write_text(json.dumps(recipe))
            seconds, peak = measure(project)
            metrics = json.loads((project / "outputs/default/training_set/manifest.json").read_text())[
                "metrics"
            ]
        tokens = metrics["tokens"] + metrics["validation_tokens"]
        print(
            f"| {megabytes:,} | {metrics['rows_read']:,} | {tokens:,} | {seconds:.0f} | {peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
