"""LoRA on one long row of WikiText-2 at a time, with all the machine's memory and within a limit."""

import argparse
from pathlib import Path

from download import public_file
from scratch import project


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--limits", nargs="+", type=float, default=[0, 1.8], help="in GB; 0 is none")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    data = {"sources": [str(public_file(options.data, "wikitext2/valid.txt"))], "validation": 0}
    data |= {"max_length": options.tokens, "attention": "block"}
    print(f"\n## One row of {options.tokens:,} tokens\n")
    print("| `memory_gb` | Peak GB | Tokens/s | Last loss | Means |\n|-|-|-|-|-|")
    for limit in options.limits:
        train = {"steps": options.steps, "batch_size": 1, "precision": "bf16", "memory_gb": limit or None}
        with project(data, adapter={"init": "default"}, train=train | {"learning_rate": 5e-4}) as made:
            made.build("lora_adapter")
            run = made.metrics("lora_adapter")
        figures = f"{run['peak_memory_gb']:.2f} | {run['tokens_per_second']:.0f} | {run['train_loss']:.4f}"
        print(f"| {limit or ''} | {figures} | {'; '.join(run['memory_savings'])} |", flush=True)


if __name__ == "__main__":
    main()
