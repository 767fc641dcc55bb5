"""One trainer's turn: reads the work as JSON, trains on its rows in order, and prints its figures as JSON."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

UNTIMED = 2
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Work = dict[str, Any]


def load(work: Work) -> Any:
    dtype = torch.bfloat16 if work["lora"] and work["precision"] == "bf16" else torch.float32
    torch.manual_seed(0)
    if isinstance(work["model"], str):
        options = {"use_kernels": False} if work["trainer"] == "lm_assets" else {}  # As `load_model` has it.
        return AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype, **options).to(DEVICE)
    options = {"attn_implementation": "flex_attention"} if work.get("flex") else {}
    with DEVICE:  # It is drawn in bf16, so that both precisions get the same weights.
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**work["model"]), dtype=torch.bfloat16, **options
        )
    return model.float() if dtype == torch.float32 else model


def padded(batch: list[Work]) -> Work:
    ids, labels = ([torch.tensor(row[key]) for row in batch] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
        "labels": pad_sequence(labels, True, -100),
    }


def ours(work: Work, rows: list[Work], scratch: Path) -> tuple[float, list[float]]:
    from lm_assets.data.dataset.index import Segment
    from lm_assets.data.dataset.order import Budget
    from lm_assets.models.adapters.adapted import Adapted
    from lm_assets.models.network import Network
    from lm_assets.models.targets import target_layers
    from lm_assets.recipe.schema import Adapter, Tracking, Train
    from lm_assets.training.checkpoints import Checkpoints
    from lm_assets.training.loop import Loop
    from lm_assets.training.run_state import RunState
    from lm_assets.training.step import fitting_budget
    from lm_assets.training.trackers import Trackers

    size, model = work["batch"], load(work)
    train = Train(
        len(rows) // size, batch_size=size, learning_rate=work["rate"], schedule="constant", warmup=0
    )
    network = Network(
        model, work["precision"], max(len(row["input_ids"]) for row in rows), work.get("tokens")
    )
    if work["lora"]:
        torch.manual_seed(0)
        adapter = Adapter(init="default")
        Adapted(model, adapter, target_layers(model, adapter), None, [], 0)
    if DEVICE.type == "cuda" and not work.get("tokens"):
        network.micro_batch_tokens = fitting_budget(network)
    examples: Any = [[Segment(np.array(row["input_ids"]), np.array(row["labels"]) >= 0)] for row in rows]
    budget, state, none = Budget(train, len(rows), 1, 1), RunState(network.micro_batch_tokens), []
    budget.examples = lambda step: list(range(len(rows)))[(step - 1) * size : step * size]
    trackers = Trackers(Tracking(), scratch, "", {}, print)
    parts = (None, state, Checkpoints(scratch), trackers, print)
    Loop(network, train, budget, examples, none, *parts).run()
    return state.timed_tokens / state.timed_seconds, state.losses


def peer(work: Work, rows: list[Work], scratch: Path) -> tuple[float, list[float]]:
    import transformers

    size, model, marks = work["batch"], load(work), []
    model.config.use_cache = False
    if work["lora"]:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    # Each step's rows come sorted by length, which spares the peer most of its padding.
    steps = [rows[start : start + size] for start in range(0, len(rows), size)]
    rows = [row for step in steps for row in sorted(step, key=lambda row: -len(row["input_ids"]))]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    if work.get("compile"):  # Block by block and for any length, which is the quickest to compile.
        os.environ.update(ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="1", ACCELERATE_DYNAMO_USE_DYNAMIC="1")
    torch.backends.cuda.enable_cudnn_sdp(False)  # As for us: it builds a kernel for each new length.
    settings = {
        "output_dir": str(scratch),
        "max_steps": len(steps),
        "per_device_train_batch_size": work["micro_batch"],
        "gradient_accumulation_steps": size // work["micro_batch"],
        "train_sampling_strategy": "sequential",
        "learning_rate": work["rate"],
        "lr_scheduler_type": "constant",
        "bf16": work["precision"] == "bf16",
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        "torch_compile": work.get("compile", False),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if work["trainer"] == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        options = SFTConfig(**settings, max_length=None, padding_free=work.get("flat", False))
        trainer = SFTTrainer(model, options, train_dataset=Dataset.from_list(rows), callbacks=[Clock()])
    else:
        collator = transformers.DataCollatorWithFlattening() if work.get("flat") else padded
        options = transformers.TrainingArguments(**settings, remove_unused_columns=False)
        trainer = transformers.Trainer(model, options, collator, rows, callbacks=[Clock()])
    trainer.train()
    tokens = sum(len(row["input_ids"]) for row in rows[UNTIMED * size :])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return tokens / (marks[-1] - marks[UNTIMED - 1]), losses


def main() -> None:
    work = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as scratch:
        speed, losses = (ours if work["trainer"] == "lm_assets" else peer)(work, work["rows"], Path(scratch))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    print(json.dumps({"speed": speed, "peak_gb": peak / 1e9, "losses": losses}))


if __name__ == "__main__":
    main()
