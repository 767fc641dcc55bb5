"""EVA on SmolLM2-135M and GSM8K, against peft's: the time, and the held-out variance that each explains."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from contender import padded
from contest import spread
from download import model_folder, public_file
from safetensors.torch import load_file, save_file
from scratch import MODEL, project
from transformers import AutoModelForCausalLM

from lm_assets.models.hardware.precision import resolve_precision
from lm_assets.worker.environment import ALLOCATOR

Rows = list[dict[str, list[int]]]
RANK = 16
DEFAULT_TAU = 0.99
PRECISION = resolve_precision("auto")


def log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def load() -> Any:
    return AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16 if PRECISION == "bf16" else torch.float32
    )


def ours(rows: Rows, saved: Path) -> float:
    """The pass, and the adapter that is made from it."""
    from lm_assets.data.dataset.index import Segment
    from lm_assets.models.adapters.adapted import NewAdapter
    from lm_assets.models.adapters.target_layers import target_layers
    from lm_assets.models.eva import components
    from lm_assets.models.eva.svd_pass import run_pass
    from lm_assets.models.network import Network
    from lm_assets.recipe.schema import Adapter

    examples: Any = [[Segment(np.array(row["input_ids"]), np.array(row["labels"]) >= 0)] for row in rows]
    model, adapter, started = load(), Adapter(rank=RANK), time.perf_counter()
    layers, network = target_layers(model, adapter), Network(model, PRECISION, 512, None)
    run_pass(network, layers, examples, adapter.eva, adapter.stored_components, saved.parent, log)
    NewAdapter(model, adapter, layers, components.from_pass(saved.parent, adapter), [], 0)
    return _ended(model, started, saved)


def peft(rows: Rows, saved: Path, tau: float) -> float:
    """It runs until successive components have a cosine of `tau`. It sees what ours does: every token."""
    from peft import EvaConfig, LoraConfig, get_peft_model, initialize_lora_eva_weights

    batches = [padded(rows[start : start + 16]) for start in range(0, len(rows), 16)]
    batches = [{key: batch[key] for key in ("input_ids", "attention_mask")} for batch in batches]
    eva = EvaConfig(use_label_mask=False, tau=tau)
    config = LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights="eva", eva_config=eva)
    model, started = load(), time.perf_counter()
    adapted = get_peft_model(model, config, low_cpu_mem_usage=True)
    # The decoder alone, which spares it the output head.
    initialize_lora_eva_weights(adapted, batches, forward_fn=lambda _, inputs: model.get_decoder()(**inputs))
    return _ended(model, started, saved)


def _ended(model: Any, started: float, saved: Path) -> float:
    seconds, suffix = time.perf_counter() - started, ".lora_A.default.weight"
    state = model.state_dict().items()
    save_file({k.removesuffix(suffix): v.float().clone() for k, v in state if k.endswith(suffix)}, saved)
    return seconds


@torch.no_grad()
def variance_shares(held_out: Rows, components: dict[str, dict[str, torch.Tensor]]) -> dict[str, list[float]]:
    """For each layer, the variance within the components' span over the most that as many could hold."""
    model, seen = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), {}
    for name in set().union(*components.values()):
        kept = seen[name] = []
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, to=kept: to.append(args[0][0]))
    for row in held_out:
        model.get_decoder()(torch.tensor([row["input_ids"]]))
    shares: dict[str, list[float]] = {who: [] for who in components}
    for name, inputs in seen.items():
        covariance = torch.cat(inputs).T.cov()
        best = torch.linalg.eigvalsh(covariance).flip(0)
        for who, own in components.items():
            if name in own:
                basis = torch.linalg.qr(own[name].T).Q
                shares[who].append(
                    float((basis.T @ covariance @ basis).trace() / best[: len(own[name])].sum())
                )
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="run peft only with its lowest tau, 0")
    options = parser.parse_args()
    with project(
        {"sources": [str(public_file(options.data, "gsm8k/train.jsonl"))], "validation": 32}
    ) as made:
        rows, held_out = made.rows(), made.rows(split="validation")
    model_folder(MODEL)
    os.environ |= ALLOCATOR | {"HF_HUB_OFFLINE": "1"}  # bitsandbytes would look online as peft imports it.
    taus = [0.0] if options.quick else [0.0, DEFAULT_TAU]
    sides = {"lm_assets": ours} | {f"peft, tau {tau:g}": partial(peft, tau=tau) for tau in taus}
    seconds: dict[str, list[float]] = {who: [] for who in sides}
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(options.repeats):
            for who, function in sides.items():
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    seconds[who].append(process.apply(function, (rows, Path(scratch, who))))
                log(f"  {who}: {seconds[who][-1]:.1f} s")
        shares = variance_shares(held_out, {who: load_file(Path(scratch, who)) for who in sides})
    print(f"\n## EVA on GSM8K, {PRECISION}\n\n| | Seconds | Over ours | Held-out variance |\n|-|-|-|-|")
    for who, times in seconds.items():
        ratios = np.divide(times, seconds["lm_assets"]).tolist()
        print(f"| {who} | {spread(times, '.1f')} | {spread(ratios, '.2f')} | {mean(shares[who]):.2%} |")


if __name__ == "__main__":
    main()
