"""The main job on GSM8K, then a few steps of Trainer + peft on the same examples, one after another."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from lm_assets.stages.launch import ALLOCATOR_ENVIRONMENT

MODEL = "HuggingFaceTB/SmolLM2-135M"
BIN = Path(sys.executable).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--peer-steps", type=int, default=7)
    options = parser.parse_args()
    recipe = {
        "model": {"name": MODEL},
        "data": {"sources": [str(options.gsm8k.resolve())], "max_length": 512, "validation": 64},
        "adapter": {"rank": 16, "alpha": 16, "init": "eva"},
        "train": {"steps": options.steps, "batch_size": 16, "learning_rate": 5e-4},
    }
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        subprocess.run([BIN / "lm-assets", "init", project], check=True, stdout=subprocess.DEVNULL)
        (project / "recipes/default.yaml").write_text(json.dumps(recipe))
        subprocess.run(
            [BIN / "dagster", "asset", "materialize", "--select", "lora_adapter"], cwd=project, check=True
        )
        ours = json.loads((project / "outputs/default/lora_adapter/manifest.json").read_text())["metrics"]
        with (project / "examples.jsonl").open("w") as examples:
            subprocess.run([BIN / "lm-assets", "inspect", "--json"], cwd=project, stdout=examples, check=True)

        print(f"\n{ours['device']}, {ours['precision']}\n| | Tokens/s | Peak GB | Our speed over it |")
        print(f"| lm_assets | {ours['tokens_per_second']:.0f} | {ours['peak_memory_gb']:.1f} | |", flush=True)
        for environment, micro_batch in product(({}, ALLOCATOR_ENVIRONMENT), (1, 4)):
            command = [sys.executable, Path(__file__).with_name("peer_trainer.py"), MODEL, examples.name]
            command += [
                f"--steps={options.peer_steps}",
                f"--micro-batch={micro_batch}",
                f"--precision={ours['precision']}",
            ]
            output = subprocess.run(
                command, env=os.environ | environment, check=True, capture_output=True, text=True
            )
            peer = json.loads(output.stdout.splitlines()[-1])
            name = f"Trainer + peft, micro-batches of {micro_batch}"
            name += ", our allocator settings" if environment else ""
            ratio = ours["tokens_per_second"] / peer["tokens_per_second"]
            print(
                f"| {name} | {peer['tokens_per_second']:.0f} | {peer['peak_memory_gb']:.1f} | {ratio:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
