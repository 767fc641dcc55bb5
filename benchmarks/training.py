"""LoRA on GSM8K and full training on WikiText-2, with SmolLM2-135M, against Trainer and TRL."""

import argparse
import json
from pathlib import Path

from contest import contest
from huggingface_hub import hf_hub_download
from scratch import MODEL, project

from lm_assets.models.precision import resolve_precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/ and wikitext2/")
    parser.add_argument("parts", nargs="*", help="lora or full; default: both")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--compiled", action="store_true", help="only the peers that use torch.compile")
    options = parser.parse_args()
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    for part in options.parts or ["lora", "full"]:
        if lora := part == "lora":
            title, source, batch, rate = "LoRA on GSM8K", "gsm8k/train.jsonl", 16, 5e-4
            peers = [
                {"trainer": name, "micro_batch": size} for name in ("trainer", "trl") for size in (1, 2, 4)
            ]
            peers += [{"trainer": "trl", "micro_batch": 2, "flat": True}]
        else:
            title, source, batch, rate = "Full training on WikiText-2", "wikitext2/valid.txt", 4, 5e-5
            peers = [{"trainer": "trainer", "micro_batch": size} for size in (1, 2, 4)]
        compiled = [{"trainer": "trainer", "micro_batch": size, "compile": True} for size in (1, 4)]
        peers = compiled if options.compiled else peers + compiled
        with project({"sources": [str(options.data.resolve() / source)], "max_length": 512}) as made:
            rows = made.rows(batch * options.steps) if lora else made.blocks(batch * options.steps, 512)
        work = {"model": MODEL, "rows": rows, "batch": batch, "rate": rate, "lora": lora}
        work["precision"] = resolve_precision(options.precision)
        contest(title, work, config, peers, options.repeats, allocator=True)


if __name__ == "__main__":
    main()
