"""Runs lm_assets and its peers in turn on the same work, each in a process of its own, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from lm_assets.models.hardware.costs import Shape, operations_per_token
from lm_assets.worker.environment import ALLOCATOR, FULL_TRAINING

Work = dict[str, Any]

OURS = {"trainer": "lm_assets", "allocator": True}
_LOSS_TOLERANCE = {"fp32": 0.001, "bf16": 0.01}
_WARM_UP_TOKENS = 48
_PEERS = {
    "trainer": "Trainer",
    "trl": "TRL's SFTTrainer",
    "dpo": "TRL's DPOTrainer",
    "grpo": "TRL's GRPOTrainer",
}


def parse_options(parser: argparse.ArgumentParser, parts: list[str], model: str) -> argparse.Namespace:
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, help="default: 3, or 1 with --quick")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--model", default=model, help="a Llama, as a Hub id or a folder")
    parser.add_argument("--quick", action="store_true", help="one timed step, against the fastest peer alone")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    if options.quick:
        options.steps = 2
    options.repeats = options.repeats or (1 if options.quick else 3)
    options.parts = options.parts or parts
    return options


def matmul_rate(precision: str) -> float:
    """Operations a second in large products. It runs apart, so that this process holds no device memory."""
    return float(subprocess.check_output([sys.executable, __file__, precision]))


def useful_operations(config: Work, rows: list[Work], lora: bool) -> float:
    """For each token."""
    tokens = sum(len(row["input_ids"]) for row in rows)
    targets = sum(label >= 0 for row in rows for label in row["labels"][1:])
    length = sum(len(row["input_ids"]) ** 2 for row in rows) / tokens
    return operations_per_token(Shape.of({"model_type": "llama"} | config), lora, length, targets / tokens)


def turn(work: Work) -> Work | None:
    """None where it ran out of memory."""
    command = [sys.executable, Path(__file__).with_name(work.get("script", "contender.py"))]
    allocator = ALLOCATOR | ({} if work["lora"] else FULL_TRAINING)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | (allocator if work.get("allocator") else {})
    done = subprocess.run(command, input=json.dumps(work), env=environment, capture_output=True, text=True)
    if done.returncode and "OutOfMemoryError" not in done.stderr:
        sys.exit(done.stderr)
    figures = None if done.returncode else json.loads(done.stdout.splitlines()[-1])
    print(f"  {label(work)}: {figures or 'out of memory'}", file=sys.stderr, flush=True)
    return figures


def label(work: Work) -> str:
    if work["trainer"] == "lm_assets":
        return "lm_assets"
    options = {
        "flat": "padding-free",
        "flex": "flex attention",
        "precompute": "the reference first",
        "compile": "compiled",
        "allocator": "our allocator settings",
    }
    name = _PEERS[work["trainer"]] + (" + peft" if work["lora"] else "")
    chosen = [text for key, text in options.items() if work.get(key)]
    return ", ".join([name, f"micro-batches of {work['micro_batch']}", *chosen])


def fastest(trial: Work, peers: list[Work]) -> list[Work]:
    """The one peer that is fastest on a small trial, with our allocator settings if they help it."""

    def speed(entry: Work) -> float:
        return (turn(trial | entry) or {"speed": 0})["speed"]

    top, best = max(((speed(entry), entry) for entry in peers), key=lambda pair: pair[0])
    return [tuned if speed(tuned := best | {"allocator": True}) > top else best]


def quick_work(work: Work, batch: int) -> Work:
    """A step of this many rows, after an untimed one in which all rows but two keep only their ends."""
    first, timed = work["rows"][:batch], work["rows"][work["batch"] :][:batch]
    first[2:] = [{key: ids[-_WARM_UP_TOKENS:] for key, ids in row.items()} for row in first[2:]]
    return work | {"rows": first + timed, "batch": batch}


def contest(
    title: str,
    work: Work,
    config: Work | None,
    peers: list[Work],
    repeats: int,
    allocator: bool,
    own_runs: Sequence[Work] = (),
) -> None:
    """Each of `peers` is tried once, and each trainer's fastest, compiled and not, goes on to the repeats.

    Without the model's `config`, the table has no share of the machine's rate.
    """
    tried = [(entry, [figures]) for entry in peers if (figures := turn(work | entry))]
    tried.sort(key=lambda pair: pair[1][0]["speed"])
    entries = [(OURS, list(own_runs))]
    entries += {(entry["trainer"], entry.get("compile")): (entry, runs) for entry, runs in tried}.values()
    entries += [(entry | {"allocator": True}, []) for entry, _ in entries[1:] if allocator]
    rates = []
    for done in range(repeats):
        rates.append(matmul_rate(work["precision"]))
        for entry, runs in entries:
            if len(runs) <= done:
                runs.append(turn(work | entry))

    own, operations = entries[0][1], useful_operations(config, work["rows"], work["lora"]) if config else 0
    print(f"\n{title}, {work['precision']}. Matrix products run at {median(rates) / 1e9:,.0f} GFLOP/s.\n")
    print(
        "| Trainer | Tokens/s | Range | Peak GB | Share of that rate | Our speed over it |\n" + "|-" * 6 + "|"
    )
    for entry, runs in entries:
        speeds = [run["speed"] for run in runs]
        share = f"{median(speeds) * operations / median(rates):.0%}" if operations else ""
        print(
            f"| {label(work | entry)} | {median(speeds):,.0f} | {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"| {median(run['peak_gb'] for run in runs):.1f} | {share} "
            f"| {median(run['speed'] for run in own) / median(speeds):.2f} |"
        )
    useful = median(run["speed"] for run in own) * operations
    print(f"\nlm_assets does {useful / 1e9:,.0f} useful GFLOP/s." if useful else "", flush=True)
    for trainer in dict.fromkeys(entry["trainer"] for entry, _ in entries[1:]):
        alike = [(entry, runs) for entry, runs in entries if entry["trainer"] == trainer]
        check_losses(work | alike[0][0], own, [run for _, runs in alike for run in runs])


def check_losses(work: Work, own: list[Work], theirs: list[Work]) -> None:
    """In bf16, a LoRA peer's losses can drift from its own in fp32. It is then run again in fp32."""
    checked = work.get("checked", "losses")

    def apart(runs: list[Work], steps: int | None = None) -> float:
        losses = [(a[checked][:steps], b[checked][:steps]) for a in runs for b in own]
        return float(np.max([np.abs(np.divide(a, b) - 1) for a, b in losses]))

    tolerance, worst = _LOSS_TOLERANCE[work["precision"]], apart(theirs)
    print(f"{_PEERS[work['trainer']]}'s {checked} differ from ours by {worst:.3%} at most.", flush=True)
    drifts = work["lora"] and work["precision"] == "bf16" and apart(theirs, 1) <= tolerance < worst
    plain = {"precision": "fp32", "micro_batch": 2, "flat": False, "flex": False, "compile": False}
    if drifts and (exact := turn(work | plain)):
        worst = apart([exact])
        print(f"Its {checked} in fp32 differ from ours in bf16 by {worst:.3%} at most.", flush=True)
    if not worst <= tolerance:
        sys.exit(f"The {checked} disagree, so the trainers did not do the same work.")


def _measure_rate(precision: str) -> float:
    import torch

    gpu = torch.cuda.is_available()
    size, dtype = 8192 if gpu else 2048, torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = torch.randn(2, size, size, device="cuda" if gpu else "cpu").to(dtype)
    float((left @ right)[0, 0])
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < 2:  # Long enough for a GPU's clock to settle.
        float((left @ right)[0, 0])
        count += 1
    return count * 2 * size**3 / (time.perf_counter() - started)


if __name__ == "__main__":
    print(_measure_rate(sys.argv[1]))
