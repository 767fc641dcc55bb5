"""Whether DPO raises held-out preference accuracy, over three seeds, on the model-written sample."""

import json

from scratch import project

from lm_assets import api

SEEDS = [0, 1, 2]
SCORES = ("accuracy", "accuracy_by_likelihood", "accuracy_per_token")

if __name__ == "__main__":
    with project(
        {"sources": ["bundled:order_pairs.jsonl"], "validation": 48},
        model={"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        objective={"type": "dpo"},
        adapter={"init": "default"},
        train={"steps": 12, "batch_size": 8, "learning_rate": 2e-4, "precision": "fp32"},
        sweep={"train.seed": SEEDS},
    ) as made:
        rows = []
        for seed in SEEDS:
            name = f"default-seed{seed}"
            scores = api.build("evaluation", name, made.root).metrics["results"]["validation"]["scores"]
            row = {"seed": seed, "val_loss": api.load("lora_adapter", name, made.root).metrics["val_loss"]}
            rows.append(
                row | {key: [scores[key][side]["value"] for side in ("base", "trained")] for key in SCORES}
            )
        print("\n".join(map(json.dumps, rows)))
