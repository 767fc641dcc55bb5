"""Builds training_set from JSONL files of growing size, and prints the time and the peak memory."""

import argparse
import json
import sys
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
from scratch import BIN, project


def write_rows(gsm8k: Path, shape: str, megabytes: int, path: Path) -> None:
    """GSM8K over and over, numbered so that no two rows are equal."""
    with path.open("w") as file:
        for number, row in enumerate(cycle(map(json.loads, gsm8k.read_text().splitlines()))):
            row = row | {"question": f"Problem {number}. {row['question']}"}
            file.write(json.dumps(row if shape == "chat" else {"text": "\n".join(row.values())}) + "\n")
            if number % 1000 == 0 and file.tell() > megabytes * 1e6:
                return


def measure(folder: Path) -> tuple[float, float]:
    """Seconds, and the highest sum of resident memory over the command's processes, in GB."""
    started, peak = time.perf_counter(), 0
    command = psutil.Popen(
        [BIN / "dagster", "asset", "materialize", "--select", "training_set"], cwd=folder, stdout=sys.stderr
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
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/train.jsonl")
    parser.add_argument("--shape", choices=["text", "chat"], default="text")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300, 1000])
    options = parser.parse_args()
    print("| MB | Rows | Tokens | Seconds | Peak GB |")
    for megabytes in options.megabytes:
        with project({"sources": ["rows.jsonl"]}) as made:
            write_rows(options.data / "gsm8k/train.jsonl", options.shape, megabytes, made.root / "rows.jsonl")
            seconds, peak = measure(made.root)
            metrics = made.metrics("training_set")
        tokens = metrics["tokens"] + metrics["validation_tokens"]
        print(
            f"| {megabytes:,} | {metrics['rows_read']:,} | {tokens:,} | {seconds:.0f} | {peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
