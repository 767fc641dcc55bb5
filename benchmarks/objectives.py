"""DPO and GRPO with LoRA on SmolLM2-135M-Instruct, against TRL."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from contest import OURS, Work, contest, fastest, parse_options, quick_work, turn
from scratch import MODEL, project

from lm_assets.models.hardware.precision import resolve_precision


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


def dpo(options: argparse.Namespace, work: Work) -> None:
    rows = pairs(inspected(options.data / "preferences/dpo_en_demo.json", options.model, {"type": "dpo"}))
    batch, quick = 4 if options.quick else 8, options.quick
    work = work | {"script": "dpo_contender.py", "rows": rows[: batch * options.steps], "batch": batch}
    tried = [{}, {"micro_batch": 2}, {"precompute": True}, {"compile": True}]
    peers = [{"trainer": "dpo", "micro_batch": 1} | entry for entry in tried]
    if quick:
        work, peers = quick_work(work, batch), fastest(quick_work(work, 2), peers)
    contest("DPO on dpo_en_demo.json", work, None, peers, options.repeats, allocator=not quick)


def grpo(options: argparse.Namespace, work: Work) -> None:
    objective = {"type": "grpo", "rewards": ["gsm8k"]}
    prompts = inspected(options.data / "gsm8k/train.jsonl", options.model, objective)
    # On a CPU, its continuous batching claims most of the memory and is many times slower.
    peers = [{"trainer": "grpo", "micro_batch": size} for size in (2, 4, 8)]
    with tempfile.TemporaryDirectory() as scratch:

        def sampled(batch: int) -> tuple[Work, Work | None]:
            """The work, and our turn at it, which leaves the samples that the peer learns from."""
            rows = [{"input_ids": row["input_ids"]} for row in prompts[: batch * options.steps]]
            # GRPO's loss follows from the rewards and the lengths alone, so it would check little.
            own = work | {"script": "grpo_contender.py", "checked": "gradient norms"}
            own |= {"rows": rows, "batch": batch, "samples": f"{scratch}/{batch}"}
            return own, turn(own | OURS | {"record": True})

        peers = fastest(sampled(1)[0], peers) if options.quick else peers
        whole, first = sampled(4)
        contest("GRPO on GSM8K's questions", whole, None, peers, options.repeats, not options.quick, [first])


def main() -> None:
    parts = {"grpo": grpo, "dpo": dpo}  # A failed check ends the script, and in bf16 DPO's is likely to.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds preferences/ and gsm8k/")
    options = parse_options(parser, [*parts], f"{MODEL}-Instruct")
    work = {"model": options.model, "lora": True, "rate": 2e-5}
    work["precision"] = resolve_precision(options.precision)
    for part in options.parts:
        parts[part](options, work)


if __name__ == "__main__":
    main()
