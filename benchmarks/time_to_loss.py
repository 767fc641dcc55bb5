"""How much sooner our whole command reaches the final validation loss of Trainer + peft on GSM8K.

The peer warms up for 10% of its steps, and decays linearly. Our time includes the start, the data, the SVD
pass, choosing the rate, validating before and after, and answering a held-out prompt.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from contest import CPU_PEER
from download import model_folder
from scratch import MODEL, project
from turns import label, turn

from lm_assets.models.hardware.precision import resolve_precision

# Ours is that of the recipe that `lm-assets init` writes.
PEER_BATCH, OUR_BATCH = 16, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=100, help="the peer's")
    parser.add_argument("--rate", type=float, default=3e-3, help="the peer's")
    parser.add_argument("--micro-batch", type=int, default=2, help="the peer's")
    parser.add_argument("--allocator", action="store_true", help="give the peer our allocator settings")
    parser.add_argument("--tuned", action="store_true", help="also eager attention and rounded lengths")
    parser.add_argument("--validation", type=int, default=64, help="the rows that are held out")
    parser.add_argument(
        "--ours",
        type=int,
        nargs="+",
        default=[120, 144, 200],
        help="our runs' steps. Each is a new project, and the first to reach the peer's loss is the last",
    )
    options = parser.parse_args()
    sources = [str(options.data.resolve() / "gsm8k/train.jsonl")]
    data = {"sources": sources, "max_length": 512, "validation": options.validation}
    recipe: dict[str, Any] = {"model": {"name": options.model}}
    with project(data, **recipe) as made:
        rows = {"rows": made.rows(PEER_BATCH * options.steps), "held_out": made.rows(split="validation")}
    work = rows | {"trainer": "trainer", "model": model_folder(options.model), "lora": True}
    work |= {"batch": PEER_BATCH, "micro_batch": options.micro_batch, "rate": options.rate, "decay": True}
    work |= {"precision": resolve_precision("auto"), "untimed": 1, "allocator": options.allocator}
    work |= CPU_PEER if options.tuned else {}
    started = time.perf_counter()
    goal = turn(work)["val_loss"]
    theirs = time.perf_counter() - started
    print("| Run | Rows | Validation loss | Seconds | Times sooner |\n|-|-|-|-|-|")
    print(f"| {label(work)} | {len(rows['rows'])} | {goal:.4f} | {theirs:.0f} | |", flush=True)
    for steps in options.ours:
        with project(data, train={"steps": steps, "batch_size": OUR_BATCH}, **recipe) as made:
            seconds, loss = made.build("lora_adapter"), made.metrics("lora_adapter")["val_loss"]
        sooner = f"{theirs / seconds:.2f}" if loss <= goal else "Not reached"
        print(f"| lm_assets | {steps * OUR_BATCH} | {loss:.4f} | {seconds:.0f} | {sooner} |", flush=True)
        if loss <= goal:
            break


if __name__ == "__main__":
    main()
