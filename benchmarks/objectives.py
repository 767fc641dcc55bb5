"""DPO and GRPO with LoRA on SmolLM2-135M-Instruct, against TRL."""

import argparse
import json
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

from contest import Work, contest, turn
from scratch import MODEL, project

from lm_assets.models.precision import resolve_precision


def inspected(source: Path, model: str, objective: Work) -> list[Work]:
    data = {"sources": [str(source.resolve())], "max_length": 2048, "validation": 0, "limit": 500}
    with project(data, model={"name": model}, objective=objective) as made:
        return [*map(json.loads, made.run("lm-assets", "inspect", "--json").splitlines())]


def pairs(sequences: list[Work]) -> list[Work]:
    """In TRL's form, where all that follows the prompt is trained."""
    rows: dict[int, Work] = defaultdict(dict)
    for sequence in sequences:
        rows[sequence["row"]][sequence["side"]] = sequence
    found = []
    for row in rows.values():
        start = min(sequence["loss_mask"].index(1) for sequence in row.values())
        answers = {f"{side}_ids": sequence["input_ids"][start:] for side, sequence in row.items()}
        found.append({"prompt_ids": row["chosen"]["input_ids"][:start]} | answers)
    return found


def dpo(data: Path, work: Work, steps: int, repeats: int) -> None:
    rows = pairs(inspected(data / "preferences/dpo_en_demo.json", work["model"], {"type": "dpo"}))
    work = work | {"script": "dpo_contender.py", "rows": rows[: 8 * steps], "batch": 8}
    options = [{"micro_batch": 1}, {"micro_batch": 2}, {"micro_batch": 1, "precompute": True}]
    peers = [{"trainer": "dpo"} | entry for entry in [*options, {"micro_batch": 1, "compile": True}]]
    contest("DPO on dpo_en_demo.json", work, None, peers, repeats, allocator=True)


def grpo(data: Path, work: Work, steps: int, repeats: int) -> None:
    prompts = inspected(data / "gsm8k/train.jsonl", work["model"], {"type": "grpo", "rewards": ["gsm8k"]})
    rows = [{"input_ids": row["input_ids"]} for row in islice(prompts, 4 * steps)]
    with tempfile.TemporaryDirectory() as samples:
        # GRPO's loss follows from the rewards and the lengths alone, so it would check little.
        work = work | {"script": "grpo_contender.py", "checked": "gradient norms", "samples": samples}
        work |= {"rows": rows, "batch": 4}
        turn(work | {"trainer": "lm_assets", "record": True})
        # On a CPU, its continuous batching claims most of the memory and is many times slower.
        peers = [{"trainer": "grpo", "micro_batch": size} for size in (2, 4, 8)]
        contest("GRPO on GSM8K's questions", work, None, peers, repeats, allocator=True)


def main() -> None:
    parts = {"dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds preferences/ and gsm8k/")
    parser.add_argument("parts", nargs="*", help="dpo or grpo; default: both")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--model", default=f"{MODEL}-Instruct", help="a Hub id or a folder")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    work = {"model": options.model, "lora": True, "rate": 2e-5}
    work["precision"] = resolve_precision(options.precision)
    for part in options.parts or parts:
        parts[part](options.data, work, options.steps, options.repeats)


if __name__ == "__main__":
    main()
