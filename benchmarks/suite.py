"""Measures the manual's figures of speed, one after another, and prints them as Markdown.

Nothing else should run on the machine meanwhile. A part that fails does not stop the others.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
from download import public_file

from lm_assets.data.parallel import cores

# Each part's script with its arguments, and the public file that it reads.
PARTS = {
    "lora": (["training.py", "lora"], "gsm8k/train.jsonl"),
    "qlora": (["training.py", "qlora"], "gsm8k/train.jsonl"),
    "full": (["training.py", "full"], "wikitext2/valid.txt"),
    "drone": (["training.py", "drone"], "openai_chat/drone_training.jsonl"),
    "dpo": (["objectives.py", "dpo"], "preferences/dpo_en_demo.json"),
    "grpo": (["objectives.py", "grpo"], "gsm8k/train.jsonl"),
    "eva": (["eva.py"], "gsm8k/train.jsonl"),
    "tokenizing": (["tokenizing.py"], "gsm8k/train.jsonl"),
}
LONG_PARTS = ("qlora", "eva")
"""The quick form runs these only by name, since they would take it past an hour on a busy host."""
QUICK_PARTS = [name for name in PARTS if name not in LONG_PARTS]
PACKAGES = ("torch", "transformers", "peft", "trl", "datasets")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data, which gets any that it lacks")
    default = f"all, but for {' and '.join(LONG_PARTS)} if quick"
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; default: {default}")
    parser.add_argument("--quick", action="store_true", help="the form that takes under an hour")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    parts = {name: PARTS[name] for name in options.parts or (QUICK_PARTS if options.quick else PARTS)}
    for file in dict.fromkeys(file for _, file in parts.values()):
        public_file(options.data, file)
    memory, load = psutil.virtual_memory().total / 2**30, os.getloadavg()[0]
    print(f"# {cores()} {platform.machine()} cores and {memory:.0f} GiB, at a load of {load:.1f}\n")
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES), flush=True)
    failed, started = [], time.monotonic()
    for name, ((script, *arguments), _) in parts.items():
        command = [sys.executable, Path(__file__).with_name(script), options.data, *arguments]
        if subprocess.call(command + (["--quick"] if options.quick else [])):
            failed.append(name)
        print(f"\n{(time.monotonic() - started) / 60:.0f} minutes have passed.", flush=True)
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
