"""Runs one trainer on a piece of work, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from lm_assets.worker.environment import ALLOCATOR, FULL_TRAINING

Work = dict[str, Any]
"""What a contender reads: the model, the rows and the step's size, with a trainer's name and options."""

OURS: Work = {"trainer": "lm_assets", "allocator": True}
# A peer holds whole logits and more activations, so it is allowed to keep all the memory that it has freed.
_PEER_ALLOCATOR = FULL_TRAINING | {"MALLOC_TRIM_THRESHOLD_": str(64 << 30)}
_TRAINERS = {
    "trainer": "Trainer",
    "trl": "TRL's SFTTrainer",
    "dpo": "TRL's DPOTrainer",
    "grpo": "TRL's GRPOTrainer",
}
_OPTIONS = {
    "flat": "padding-free",
    "flex": "flex attention",
    "eager": "eager attention",
    "pad_to": "rounded lengths",
    "precompute": "the reference first",
    "compile": "compiled",
    "allocator": "our allocator settings",
}


class TurnFailed(Exception):
    """A trainer's process ended with an error. The message is what it printed."""


def turn(work: Work) -> Work:
    """The figures that the contender prints, such as its `speed`, `peak_gb` and `losses`."""
    command = [sys.executable, Path(__file__).with_name(work.get("script", "contender.py"))]
    ours = work["trainer"] == "lm_assets"
    allocator = ALLOCATOR | (({} if work["lora"] else FULL_TRAINING) if ours else _PEER_ALLOCATOR)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | (allocator if work.get("allocator") else {})
    done = subprocess.run(command, input=json.dumps(work), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise TurnFailed(f"{done.stderr}\n{label(work)} ended with status {done.returncode}.")
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"  {label(work)}: {figures}", file=sys.stderr, flush=True)
    return figures


def label(work: Work) -> str:
    if work["trainer"] == "lm_assets":
        return f"lm_assets, {work['precision']}"
    name = _TRAINERS[work["trainer"]] + (" + peft" if work["lora"] else "")
    chosen = [text for key, text in _OPTIONS.items() if work.get(key)]
    return ", ".join([name, work["precision"], f"micro-batches of {work['micro_batch']}", *chosen])
