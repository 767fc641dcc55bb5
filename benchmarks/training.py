"""LoRA and QLoRA on GSM8K, LoRA on tool calls, and full training on WikiText-2, against Trainer and TRL."""

import argparse
from pathlib import Path
from statistics import median

from contest import OURS, contest, fastest, parse_options, quick_work, turn
from scratch import MODEL, model_config, project

from lm_assets.models.hardware.precision import resolve_precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/, wikitext2/ and openai_chat/")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--compiled", action="store_true", help="only the peers that use torch.compile")
    only.add_argument("--uncompiled", action="store_true", help="only those that do not")
    options = parse_options(parser, ["lora", "qlora", "full", "drone"], MODEL)
    config = model_config(options.model)
    for part in options.parts:
        lora, length, sizes = part != "full", 512, (1, 4)
        if part == "drone":  # Its rows are long, and all begin with the same system prompt and tools.
            title, source, batch, rate = (
                "LoRA on drone commands",
                "openai_chat/drone_training.jsonl",
                16,
                5e-4,
            )
            length, sizes = 4096, (1, 2)
            peers = [{"trainer": "trainer", "micro_batch": size} for size in sizes]
        elif part == "qlora":
            title, source, batch, rate = "QLoRA on GSM8K", "gsm8k/train.jsonl", 16, 5e-4
            peers = [{"trainer": "trainer", "micro_batch": size} for size in (2, 4)]
        elif lora:
            title, source, batch, rate = "LoRA on GSM8K", "gsm8k/train.jsonl", 16, 5e-4
            peers = [
                {"trainer": name, "micro_batch": size} for name in ("trainer", "trl") for size in (1, 2, 4)
            ]
            peers += [{"trainer": "trl", "micro_batch": 2, "flat": True}]
        else:
            title, source, batch, rate = "Full training on WikiText-2", "wikitext2/valid.txt", 4, 5e-5
            peers = [{"trainer": "trainer", "micro_batch": size} for size in (1, 2, 4)]
        compiled = [{"trainer": "trainer", "micro_batch": size, "compile": True} for size in sizes]
        peers = ([] if options.compiled else peers) + ([] if options.uncompiled else compiled)
        data = {"sources": [str(options.data.resolve() / source)], "max_length": length}
        with project(data, model={"name": options.model}) as made:
            rows = made.rows(batch * options.steps) if lora else made.blocks(batch * options.steps, 512)
        if len(rows) < batch * options.steps:
            parser.error(f"{source} has rows for only {len(rows) // batch} steps")
        work = {"model": options.model, "rows": rows, "batch": batch, "rate": rate, "lora": lora}
        work["quantize"] = part == "qlora"
        work["precision"] = resolve_precision(options.precision)
        if options.quick:
            work, peers = quick_work(work, batch), fastest(quick_work(work, max(sizes)), peers)
        # Shared tokens are not computed, so a share of the machine's rate would mislead.
        contest(
            title,
            work,
            None if part == "drone" else config,
            peers,
            options.repeats,
            allocator=not options.quick,
        )
        if part == "qlora":
            speeds = [turn(work | OURS | {"quantize": False})["speed"] for _ in range(options.repeats)]
            print(f"With its base in 16 or 32 bits, lm_assets does {median(speeds):,.0f} tokens/s.")


if __name__ == "__main__":
    main()
