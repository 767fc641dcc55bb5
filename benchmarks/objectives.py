"""DPO and GRPO with LoRA on SmolLM2-135M-Instruct, against TRL."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from contest import CPU_PEER, common_choices, contest, micro_batches, parse_options, with_warm_up
from download import model_folder, public_file
from scratch import MODEL, project
from turns import OURS, Work, turn

from lm_assets.models.hardware.precision import resolve_precision


def inspected(source: Path, model: str, objective: Work) -> list[Work]:
    data = {"sources": [str(source)], "max_length": 2048, "validation": 0, "limit": 500}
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


def dpo(options: argparse.Namespace, work: Work) -> bool:
    source = public_file(options.data, "preferences/dpo_en_demo.json")
    rows = pairs(inspected(source, options.model, {"type": "dpo"}))
    work = work | {"script": "dpo_contender.py", "trainer": "dpo", "checked": ["losses", "gradient norms"]}
    # bf16 moves a long answer's log-probability by about 1, and so the loss of four pairs by about 5%.
    work |= with_warm_up(rows, 4, options.steps) | {"rounding": 0.15}
    trial = work | with_warm_up(rows, 2 if options.quick else 4, 1)
    sizes = micro_batches(1) if options.quick else micro_batches(1, 2)  # Two pairs take 13 GB.
    choices = [sizes, [{"precompute": True}], *common_choices(work, options)]
    return contest("DPO on dpo_en_demo.json", work, trial, choices, options.repeats)


def grpo(options: argparse.Namespace, work: Work) -> bool:
    source = public_file(options.data, "gsm8k/train.jsonl")
    prompts = inspected(source, options.model, {"type": "grpo", "rewards": ["gsm8k"]})
    rows = [{"input_ids": prompt["input_ids"]} for prompt in prompts]
    # GRPO's loss follows from the rewards and the lengths alone, so it would check little.
    work = work | {"script": "grpo_contender.py", "trainer": "grpo", "checked": ["gradient norms"]}
    work |= {"new_tokens": 64 if options.quick else 128, "rounding": 0.03}
    # On a CPU, TRL's continuous batching claims most of the memory and is many times slower.
    choices = [micro_batches(2, 4, 8), *common_choices(work, options, compiles=False)]
    with tempfile.TemporaryDirectory() as scratch:
        trial = work | with_warm_up(rows, 1, 1) | {"samples": f"{scratch}/trial"}
        turn(trial | OURS)  # It leaves the samples that the peer learns from.
        work |= with_warm_up(rows, 2 if options.quick else 4, options.steps) | {"samples": f"{scratch}/work"}
        return contest("GRPO on GSM8K's questions", work, trial, choices, options.repeats)


def main() -> None:
    parts = {"dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    options = parse_options(parser, [*parts], f"{MODEL}-Instruct")
    work = {"model": model_folder(options.model), "lora": True, "rate": 2e-5} | CPU_PEER
    work["precision"] = resolve_precision(options.precision)
    passed = [parts[name](options, work) for name in options.parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
