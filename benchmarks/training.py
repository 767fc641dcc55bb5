"""LoRA and QLoRA on GSM8K, LoRA on tool calls, and full training on WikiText-2, against Trainer and TRL."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from contest import CPU_PEER, common_choices, contest, micro_batches, parse_options, with_warm_up
from download import model_folder, public_file
from scratch import MODEL, project

from lm_assets.models.hardware.precision import resolve_precision


@dataclass(frozen=True)
class Part:
    title: str
    source: str
    batch: int
    trial_batch: int
    """The rows of a step in a quick trial."""
    micro_batches: tuple[int, ...]
    """The sizes that the peer tries."""
    trainers: tuple[str, ...] = ()
    """The peers that are tried after Trainer."""
    max_length: int = 512
    lora: bool = True
    quantize: bool = False


PARTS = {
    "lora": Part("LoRA on GSM8K", "gsm8k/train.jsonl", 16, 16, (1, 2, 4), trainers=("trl",)),
    "qlora": Part("QLoRA on GSM8K", "gsm8k/train.jsonl", 16, 8, (2, 4, 8), quantize=True),
    "full": Part("Full training on WikiText-2", "wikitext2/valid.txt", 4, 4, (1, 2, 4), lora=False),
    # Its rows are long, and all begin with the same system prompt and tools.
    "drone": Part("LoRA on tool calls", "openai_chat/drone_training.jsonl", 8, 2, (1, 2), max_length=4096),
}


def run(part: Part, options: argparse.Namespace) -> bool:
    data = {"sources": [str(public_file(options.data, part.source))], "max_length": part.max_length}
    count, precision = part.batch * options.steps, resolve_precision(options.precision)
    with project(data, model={"name": options.model}) as made:
        rows = made.rows(count) if part.lora else made.blocks(count, part.max_length)
    work = {"model": model_folder(options.model), "lora": part.lora, "quantize": part.quantize}
    work |= {"precision": precision, "rate": 5e-4 if part.lora else 5e-5, "checked": ["losses"]}
    work |= {"trainer": "trainer"} | CPU_PEER | with_warm_up(rows, part.batch, options.steps)
    trial = work | with_warm_up(rows, part.trial_batch if options.quick else part.batch, 1)
    trainers = [{"trainer": name} for name in part.trainers]
    choices = [micro_batches(*part.micro_batches), trainers, *common_choices(work, options)]
    return contest(part.title, work, trial, choices, options.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    options = parse_options(parser, [*PARTS], MODEL)
    passed = [run(PARTS[name], options) for name in options.parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
