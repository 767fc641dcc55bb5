"""One trainer's turn: reads the work as JSON, trains on its rows in order, and prints its figures as JSON."""

import json
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Work = dict[str, Any]


class Clock(TrainerCallback):
    """Notes when each step ends, for either trainer."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def timed_seconds(self, work: Work) -> float:
        return self.marks[-1] - self.marks[work["untimed"] - 1]


def timed_rows(work: Work) -> list[Work]:
    return work["rows"][work["untimed"] * work["batch"] :]


def timed_tokens(work: Work) -> int:
    return sum(len(row["input_ids"]) for row in timed_rows(work))


def load(work: Work) -> Any:
    dtype = torch.bfloat16 if work["lora"] and work["precision"] == "bf16" else torch.float32
    torch.manual_seed(0)
    if work.get("quantize"):  # It gives bitsandbytes' own layers, so the peer is loaded by it too.
        from lm_assets.models.loading import load_model

        return load_model(Path(work["model"]), dtype, DEVICE, "4bit")
    if isinstance(work["model"], str):
        options = {"use_kernels": False} if work["trainer"] == "lm_assets" else {}  # As `load_model` has it.
        return AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype, **options).to(DEVICE)
    options = {"attn_implementation": "flex_attention"} if work.get("flex") else {}
    with DEVICE:  # It is drawn in bf16, so that both precisions get the same weights.
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**work["model"]), dtype=torch.bfloat16, **options
        )
    return model.float() if dtype == torch.float32 else model


def padded(batch: list[Work], multiple: int = 1) -> Work:
    length = multiple * math.ceil(max(len(row["input_ids"]) for row in batch) / multiple)

    def stacked(rows: list[list[int]], padding: int) -> torch.Tensor:
        return torch.tensor([row + [padding] * (length - len(row)) for row in rows])

    return {
        "input_ids": stacked([row["input_ids"] for row in batch], 0),
        "attention_mask": stacked([[1] * len(row["input_ids"]) for row in batch], 0),
        "labels": stacked([row["labels"] for row in batch], -100),
    }


def our_network(work: Work, longest: int) -> Any:
    from lm_assets.models.network import Network

    return Network(load(work), work["precision"], longest, work.get("tokens"))


def our_run(work: Work, network: Any, examples: Any, scratch: Path, *objective: Any) -> tuple[Clock, Work]:
    """When each step ended, and the steps' losses and gradient norms."""
    from lm_assets.data.dataset.order import Budget
    from lm_assets.models.adapters.adapted import NewAdapter
    from lm_assets.models.adapters.target_layers import target_layers
    from lm_assets.models.hardware.costs import Shape
    from lm_assets.models.hardware.memory import limit_bytes
    from lm_assets.models.memory.budget import MemoryBudget
    from lm_assets.models.memory.footprint import Footprint
    from lm_assets.recipe.schema import Adapter, Tracking, Train
    from lm_assets.training.checkpoint.checkpoints import Checkpoints
    from lm_assets.training.checkpoint.run_state import RunState
    from lm_assets.training.loop import Loop
    from lm_assets.training.trackers import Trackers

    size, count, model, norms, clock = work["batch"], len(work["rows"]), network.model, [], Clock()
    train = Train(count // size, batch_size=size, learning_rate=work["rate"], schedule="constant", warmup=0)
    train = replace(train, checkpoint_every=train.steps)  # After the clock stops, since the peer saves none.
    if work["lora"]:
        torch.manual_seed(0)
        adapter = Adapter(init="default")
        NewAdapter(model, adapter, target_layers(model, adapter), None, [], 0)
    if DEVICE.type == "cuda" and not work.get("tokens"):
        run = replace(train, precision=work["precision"]), Adapter() if work["lora"] else None
        footprint = Footprint(Shape.of(model.config.to_dict()), *run, gpu=True)
        network.micro_batch_tokens = MemoryBudget(footprint, limit_bytes(DEVICE)).micro_batch_tokens
    budget, state, none = Budget(train, count, 1, 1), RunState(network.micro_batch_tokens), []
    budget.examples = lambda step: list(range(count))[(step - 1) * size : step * size]
    trackers = Trackers(Tracking(every=1), scratch, "", {}, print)
    trackers.report = lambda values, _: (clock.on_step_end(), norms.append(values["train/gradient_norm"]))
    parts = (None, state, Checkpoints(scratch), trackers, print, *objective)
    Loop(network, train, budget, examples, none, *parts).run()
    return clock, {"losses": state.losses, "gradient norms": norms}


def ours(work: Work, rows: list[Work], scratch: Path) -> Work:
    from lm_assets.data.dataset.index import Segment

    network = our_network(work, max(len(row["input_ids"]) for row in rows))
    examples = [[Segment(np.array(row["input_ids"]), np.array(row["labels"]) >= 0)] for row in rows]
    clock, figures = our_run(work, network, examples, scratch)
    return {"speed": timed_tokens(work) / clock.timed_seconds(work)} | figures


def peer_model(work: Work) -> Any:
    model = load(work)
    model.config.use_cache = False
    if work.get("eager"):
        model.set_attn_implementation("eager")
    if work["lora"]:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    return model


def by_length(rows: list[Work], size: int, length: Callable[[Work], int]) -> list[Work]:
    """Each step's rows come sorted, which spares the peer most of its padding."""
    steps = (rows[start : start + size] for start in range(0, len(rows), size))
    return [row for step in steps for row in sorted(step, key=length, reverse=True)]


def peer_settings(work: Work, scratch: Path, sequences: int = 1) -> Work:
    """`sequences` is how many of the peer's examples a row gives."""
    if work.get("compile"):  # Block by block and for any length, which is the quickest to compile.
        os.environ.update(ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="1", ACCELERATE_DYNAMO_USE_DYNAMIC="1")
    torch.backends.cuda.enable_cudnn_sdp(False)  # As for us: it builds a kernel for each new length.
    return {
        "output_dir": str(scratch),
        "max_steps": len(work["rows"]) // work["batch"],
        "per_device_train_batch_size": work["micro_batch"],
        "gradient_accumulation_steps": work["batch"] * sequences // work["micro_batch"],
        "train_sampling_strategy": "sequential",
        "learning_rate": work["rate"],
        "lr_scheduler_type": "linear" if work.get("decay") else "constant",
        "warmup_steps": 0.1 if work.get("decay") else 0,
        "bf16": work["precision"] == "bf16",
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        "torch_compile": work.get("compile", False),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def logged(trainer: Any, name: str) -> list[float]:
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def peer_figures(trainer: Any) -> Work:
    return {"losses": logged(trainer, "loss"), "gradient norms": logged(trainer, "grad_norm")}


def peer(work: Work, rows: list[Work], scratch: Path) -> Work:
    import transformers

    model, clock, settings = peer_model(work), Clock(), peer_settings(work, scratch)
    rows = by_length(rows, work["batch"], lambda row: len(row["input_ids"]))
    if work["trainer"] == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        options = SFTConfig(**settings, max_length=None, pad_to_multiple_of=work.get("pad_to"))
        trainer = SFTTrainer(model, options, train_dataset=Dataset.from_list(rows), callbacks=[clock])
    else:
        padding = partial(padded, multiple=work.get("pad_to") or 1)
        collator = transformers.DataCollatorWithFlattening() if work.get("flat") else padding
        options = transformers.TrainingArguments(**settings, remove_unused_columns=False)
        trainer = transformers.Trainer(model, options, collator, rows, callbacks=[clock])
    trainer.train()
    figures = {"speed": timed_tokens(work) / clock.timed_seconds(work)} | peer_figures(trainer)
    return figures | (
        {"val_loss": loss_per_target(trainer.model, work["held_out"])} if "held_out" in work else {}
    )


@torch.no_grad()
def loss_per_target(model: Any, rows: list[Work]) -> float:
    targets = sum(label >= 0 for row in rows for label in row["labels"][1:])
    batches = ({key: own.to(DEVICE) for key, own in padded([row]).items()} for row in rows)
    return sum(float(model.eval()(**batch, num_items_in_batch=targets).loss) for batch in batches)


def main(ours: Callable[..., Work], peer: Callable[..., Work]) -> None:
    work = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as scratch:
        figures = (ours if work["trainer"] == "lm_assets" else peer)(work, work["rows"], Path(scratch))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    print(json.dumps(figures | {"peak_gb": peak / 1e9}))


if __name__ == "__main__":
    main(ours, peer)
