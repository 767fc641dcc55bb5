"""Times `inspect` on many conversations and on long ones."""

import argparse
import json
import time
from collections.abc import Iterable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

from scratch import project


def conversations(gsm8k: Path, exchanges: Iterable[int]) -> Iterator[str]:
    """GSM8K over and over, numbered so that no two questions are equal."""
    rows = zip(count(), cycle(map(json.loads, gsm8k.read_text().splitlines())))
    for length in exchanges:
        messages = []
        for number, row in islice(rows, length):
            messages.append({"role": "user", "content": f"Problem {number}. {row['question']}"})
            messages.append({"role": "assistant", "content": row["answer"]})
        yield json.dumps({"messages": messages}) + "\n"


def seconds(model: str, rows: Iterable[str]) -> float:
    """Of building the data stages. A run on one other row comes first, which fetches the tokenizer."""
    with project({"sources": ["rows.jsonl"], "validation": 0}, model={"name": model}) as made:
        for lines in (['{"prompt": "Hi", "completion": "Hello"}\n'], rows):
            with (made.root / "rows.jsonl").open("w") as file:
                file.writelines(lines)
            started = time.perf_counter()
            made.run("lm-assets", "inspect", "--json", "--limit", "1")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--long-rows", type=int, default=50, help="enough to outweigh the start")
    options = parser.parse_args()
    cases = {
        "One row of 2 turns (the start)": [1],
        f"{options.rows:,} rows of 2 turns": [1] * options.rows,
        f"{options.rows:,} rows of 2 to 8 turns": list(islice(cycle(range(1, 5)), options.rows)),
        **{f"{options.long_rows} rows of {2 * n:,} turns": [n] * options.long_rows for n in (95, 950)},
    }
    print("| Conversations | Seconds |")
    for label, exchanges in cases.items():
        rows = conversations(options.data / "gsm8k/train.jsonl", exchanges)
        print(f"| {label} | {seconds(options.model, rows):.1f} |", flush=True)


if __name__ == "__main__":
    main()
