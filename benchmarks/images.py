"""Times three epochs on pictures: TRL's SFTTrainer with its tower frozen, and ours from cold and stored.

Each step takes every row, so that all three see the same batches, and they start from the same adapter.
The times are of whole commands. `training_seconds` leaves out the start, loading, and our encoding.

In plain transformers the tower takes 1.5 s a picture on two cores, of which 65% is matrix products and 18%
attention. About 23 s of a cold command go to imports and loading.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scratch import Project, project

EPOCHS, RATE, MICRO_BATCH = 3, 1e-3, 4
QUESTION = "What colour is the disc?"
COLOURS = ("red", "green", "blue", "orange")


def write_rows(folder: Path, count: int) -> None:
    folder.mkdir()
    random, rows = np.random.RandomState(0), []
    for number in range(count):
        picture, colour = Image.new("RGB", (512, 512), "white"), COLOURS[number % len(COLOURS)]
        ImageDraw.Draw(picture).circle(random.randint(100, 400, 2).tolist(), 90, colour)
        picture.save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "prompt": QUESTION, "completion": f"It is {colour}."})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def peer(model: str) -> dict[str, Any]:
    """Runs in the project's folder, after our `start` recipe has saved an untrained adapter."""
    import torch
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    start = "outputs/start/lora_adapter"
    processor = AutoProcessor.from_pretrained(start, backend="pil")
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    rows = [
        {
            "images": [Image.open(f"pictures/{row['image']}")],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, Path("pictures/rows.jsonl").read_text().splitlines())
    ]
    options = SFTConfig(
        "trl",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=len(rows) // MICRO_BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_length=None,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    adapted = PeftModel.from_pretrained(base, start, is_trainable=True)
    trainer = SFTTrainer(adapted, options, train_dataset=Dataset.from_list(rows), processing_class=processor)
    collate = trainer.data_collator

    def without_last_line_end(examples: list[Any]) -> Any:
        """TRL also trains on the line end that follows the end of the turn."""
        batch = collate(examples)
        for labels in batch["labels"]:
            labels[(labels >= 0).nonzero()[-1]] = -100
        return batch

    trainer.data_collator = without_last_line_end
    seconds = trainer.train().metrics["train_runtime"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"training_seconds": seconds, "losses": losses}


def ours(made: Project, name: str, **train: Any) -> dict[str, Any]:
    (made.root / f"recipes/{name}.yaml").write_text(json.dumps({"extends": "default", "train": train}))
    started = time.perf_counter()
    made.run("lm-assets", "build", "--recipe", name)
    seconds, output = time.perf_counter() - started, made.root / "outputs" / name / "lora_adapter"
    metrics = json.loads((output / "manifest.json").read_text())["metrics"]
    return {
        "seconds": seconds,
        "training_seconds": metrics["tokens"] / metrics["tokens_per_second"],
        "losses": json.loads((output / "losses.json").read_text())["train"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="an Idefics 3")
    parser.add_argument("--rows", type=int, default=16, help=f"a multiple of {MICRO_BATCH}")
    parser.add_argument("--resolution", type=int, default=512, help="SmolVLM's tile is 512 pixels wide")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    if options.peer:
        return print(json.dumps(peer(model)))
    train = {"steps": EPOCHS, "batch_size": options.rows, "learning_rate": RATE, "schedule": "constant"}
    with project(
        {"sources": ["pictures"], "validation": 0},
        model={"name": model},
        images={"resolution": options.resolution},
        adapter={"init": "default"},
        train=train | {"warmup": 0, "betas": [0.9, 0.999], "precision": "fp32"},
    ) as made:
        write_rows(made.root / "pictures", options.rows)
        # A decay or a rate of 1e-30 changes a fingerprint and no weight.
        results = {"cold": ours(made, "cold"), "stored": ours(made, "stored", weight_decay=1e-30)}
        ours(made, "start", steps=1, batch_size=1, learning_rate=1e-30)
        started = time.perf_counter()
        printed = made.run(sys.executable, str(Path(__file__).resolve()), "--peer", "--model", model)
        theirs = {"seconds": time.perf_counter() - started} | json.loads(printed.splitlines()[-1])
    for name, result in (results | {"trl": theirs}).items():
        ratios = {f"trl_over_{key}": theirs[key] / result[key] for key in ("seconds", "training_seconds")}
        print(json.dumps({"trainer": name, **result, **ratios}))
        np.testing.assert_allclose(result["losses"], theirs["losses"], rtol=2e-3)


if __name__ == "__main__":
    main()
