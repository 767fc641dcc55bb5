"""JSONL to shards, against datatrove and datasets.map; then one edit among 100 files, and the start-ups."""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from contest import spread
from data import write_rows
from download import public_file
from scratch import MODEL, Project, project

from lm_assets.data.parallel import cores

FILES = 100
TOKENIZER = "tokenizer.json"


def datatrove(source: Path, output: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenizer = str(source.with_name(TOKENIZER))
    writer = DocumentTokenizer(str(output), tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    steps = [JsonlReader(str(source)), writer]
    LocalPipelineExecutor(steps, tasks=cores(), logging_dir=str(output / "logs")).run()


def datasets_map(source: Path, output: Path) -> None:
    from datasets import load_dataset
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(source.with_name(TOKENIZER)))

    def tokenize(texts: list[str]) -> dict[str, list[list[int]]]:
        return {"input_ids": [[*encoding.ids, 0] for encoding in tokenizer.encode_batch_fast(texts)]}

    rows = load_dataset("json", data_dir=str(source), split="train", cache_dir=str(output))
    options = {
        "input_columns": "text",
        "remove_columns": "text",
        "cache_file_name": str(output / "ids.arrow"),
    }
    rows.map(tokenize, batched=True, num_proc=cores(), **options)


PEERS = {"datatrove": datatrove, "datasets.map": datasets_map}


def save_tokenizer(path: Path) -> None:
    """As transformers loads it, which splits spaces before digits otherwise than the model's own file."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.save(str(path))


def digest(who: str, folder: Path) -> str:
    """Of all the documents' ids, in any order."""
    import pyarrow as pa

    if who == "datatrove":
        parts = [np.fromfile(path, np.uint16) for path in folder.glob("*.ds")]
    else:
        pattern, opened = (
            ("**/tokens.arrow", pa.ipc.open_file)
            if who == "lm_assets"
            else ("ids*.arrow", pa.ipc.open_stream)
        )
        columns = [opened(path).read_all()["input_ids"] for path in folder.glob(pattern)]
        parts = [chunk.flatten().to_numpy() for column in columns for chunk in column.chunks]
    ids = np.concatenate(parts).astype(np.uint16)
    documents = sorted(document.tobytes() for document in np.split(ids, np.flatnonzero(ids == 0) + 1))
    return hashlib.sha256(b"".join(documents)).hexdigest()


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def peer(who: str, source: Path, output: Path) -> None:
    command = [sys.executable, __file__, source, "--peer", who, "--output", output]
    subprocess.run(command, check=True, capture_output=True)


def edits(made: Project, edited: Path) -> dict[str, float]:
    """Start-up is what a run that builds one tiny file in an empty project takes."""
    seconds = {"The same command again": made.build("training_set")}
    with edited.open("a") as file:
        file.write('{"text": "One more row."}\n')
    seconds["After an edit to one file"] = made.build("training_set")
    with project({"sources": ["one.jsonl"], "validation": 0}) as tiny:
        (tiny.root / "one.jsonl").write_text('{"text": "One row."}\n')
        seconds["Start-up: a first build of one row"] = tiny.build("training_set")
    return seconds | {"`lm-assets --help`": timed(made.run, "lm-assets", "--help")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("--megabytes", type=int, help="default: 2,000, or 200 with --quick")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--against", nargs="+", choices=PEERS, help="default: both, or datasets.map with --quick"
    )
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return PEERS[options.peer](options.data, options.output)
    options.megabytes = options.megabytes or (200 if options.quick else 2000)
    options.against = options.against or (["datasets.map"] if options.quick else list(PEERS))
    rounds, digests = [], set()
    with tempfile.TemporaryDirectory() as scratch:
        whole, source = Path(scratch, "whole"), Path(scratch, "files")
        write_rows(public_file(options.data, "gsm8k/train.jsonl"), "text", options.megabytes, whole)
        lines = whole.read_text().splitlines(keepends=True)
        source.mkdir()
        save_tokenizer(source.with_name(TOKENIZER))
        for _ in range(options.repeats):
            for number in range(FILES):
                (source / f"{number:03d}.jsonl").write_text("".join(lines[number::FILES]))
            seconds = {}
            for who in options.against:
                with tempfile.TemporaryDirectory() as output:
                    seconds[who] = timed(peer, who, source, Path(output))
                    digests.add(digest(who, Path(output)))
            with project({"sources": [str(source)]}) as made:
                seconds["lm_assets"] = made.build("training_set")
                digests.add(digest("lm_assets", made.root / ".lm_assets/results"))
                rounds.append(seconds | edits(made, source / "050.jsonl"))
            print(rounds[-1], file=sys.stderr)
    print(f"\n## Tokenizing {options.megabytes:,} MB in {FILES} files\n\n| | Seconds | Over ours |\n|-|-|-|")
    for name in rounds[0]:
        ratios = [seconds[name] / seconds["lm_assets"] for seconds in rounds]
        ratio = spread(ratios, ".2f") if name in PEERS else ""
        print(f"| {name} | {spread([seconds[name] for seconds in rounds], '.1f')} | {ratio} |")
    if len(digests) > 1:
        sys.exit("The ids differ, so the tools did not do the same work.")


if __name__ == "__main__":
    main()
