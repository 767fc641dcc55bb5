"""The main job on GSM8K, then a few steps of Trainer + peft on the same examples, one after another."""

import argparse
from itertools import product
from pathlib import Path

from contest import label, turn
from scratch import MODEL, project

BATCH, RATE = 16, 5e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/train.jsonl")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--peer-steps", type=int, default=6)
    options = parser.parse_args()
    data = {
        "sources": [str(options.data.resolve() / "gsm8k/train.jsonl")],
        "max_length": 512,
        "validation": 64,
    }
    train = {"steps": options.steps, "batch_size": BATCH, "learning_rate": RATE}
    with project(data, adapter={"rank": 16, "alpha": 16, "init": "eva"}, train=train) as made:
        made.build("lora_adapter")
        ours, rows = made.metrics("lora_adapter"), made.rows(BATCH * options.peer_steps)
    print(f"\n{ours['device']}, {ours['precision']}")
    print(f"Validation loss fell from {ours['base_val_loss']:.4f} to {ours['val_loss']:.4f}.\n")
    print("| Trainer | Tokens/s | Peak GB | Our speed over it |\n|-|-|-|-|")
    print(f"| lm_assets | {ours['tokens_per_second']:.0f} | {ours['peak_memory_gb']:.2f} | |", flush=True)
    work = {"model": MODEL, "rows": rows, "batch": BATCH, "rate": RATE, "precision": ours["precision"]}
    for allocator, size in product((False, True), (1, 2, 4)):
        entry = work | {"trainer": "trainer", "lora": True, "micro_batch": size, "allocator": allocator}
        peer = turn(entry)
        ratio = ours["tokens_per_second"] / peer["speed"]
        print(f"| {label(entry)} | {peer['speed']:.0f} | {peer['peak_gb']:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
