"""Trainer + peft on the examples that `lm-assets inspect --json` printed. Prints its figures as JSON."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

BATCH, UNTIMED = 16, 2


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.marks.append((time.perf_counter(), state.num_input_tokens_seen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("examples", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    options = parser.parse_args()

    rows = [
        {
            "input_ids": row["input_ids"],
            "attention_mask": [1] * len(row["input_ids"]),
            "labels": [i if on else -100 for i, on in zip(row["input_ids"], row["loss_mask"], strict=True)],
        }
        for row in map(json.loads, options.examples.read_text().splitlines())
        if row["split"] == "train"
    ]
    bf16 = options.precision == "bf16"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16 if bf16 else torch.float32
    )
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    clock = Clock()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.micro_batch,
            gradient_accumulation_steps=BATCH // options.micro_batch,
            learning_rate=5e-4,
            bf16=bf16,
            use_cpu=not torch.cuda.is_available(),
            include_num_input_tokens_seen="non_padding",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        collator = DataCollatorForSeq2Seq(tokenizer)
        Trainer(model, arguments, data_collator=collator, train_dataset=rows, callbacks=[clock]).train()
    (start, before), (end, after) = clock.marks[UNTIMED - 1], clock.marks[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps({"tokens_per_second": (after - before) / (end - start), "peak_memory_gb": peak}))


if __name__ == "__main__":
    main()
