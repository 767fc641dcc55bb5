"""Whether GRPO raises held-out accuracy, and distillation lowers the held-out KL, over three seeds.

The task is the bundled, model-written sums. Each student learns from the GRPO result of its own seed.
"""

import json
import tempfile
from pathlib import Path

from scratch import Project

SEEDS = (0, 1, 2)
RIGHT = "reward/data/sums_rewards.py:right"


def build(project: Project, name: str, recipe: dict) -> dict:
    (project.root / f"recipes/{name}.yaml").write_text(json.dumps({"extends": "default", **recipe}))
    project.build(f"{name}/lora_adapter")
    return json.loads((project.root / "outputs" / name / "lora_adapter/manifest.json").read_text())["metrics"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        project.run("lm-assets", "init", "--example", "grpo")
        for seed in SEEDS:
            shared = {"data": {"validation": 24}, "train": {"seed": seed, "precision": "fp32"}}
            found = build(project, f"grpo{seed}", shared)
            before, after = (found[f"{side}_{RIGHT}"] for side in ("base_val", "val"))
            print(f"seed {seed}: GRPO, held-out accuracy {before:.3f} before, {after:.3f} after", flush=True)
            objective = {"type": "distill", "teacher": {"recipe": f"grpo{seed}"}, "on_policy": True}
            found = build(project, f"distill{seed}", shared | {"objective": objective})
            before, after = found["base_val_loss"], found["val_loss"]
            print(
                f"seed {seed}: distillation, held-out KL {before:.3f} before, {after:.3f} after", flush=True
            )


if __name__ == "__main__":
    main()
