"""The `agent` example: what it learns on several seeds, and a step's time beside TRL's GRPOTrainer.

For the time, the shop gets further tools, until their definitions have 1,000 tokens. Each trainer samples its
own rollouts from the same model, and the rewards have a little noise, so that no group can be skipped.
"""

import argparse
import json
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

from scratch import Project

from lm_assets.assets.model.warm_start import checkpoints_of
from lm_assets.store.store import Store

PROMPTS, GENERATIONS, TURNS, NEW_TOKENS, DEFINITION_TOKENS = 2, 8, 4, 40, 1000
MODEL = "outputs/calls/merged_model"
_LARGER_SHOP = """

class LargerShop(Shop):
    def get_reward(self) -> float:
        return super().get_reward() + random.random() / 100
"""
_FURTHER_TOOL = '''
    def update_{0}(self, order: int, value: str) -> str:
        """Changes the {0} of an order.

        Args:
            order: Its number.
            value: The new {0}.
        """
        return "Changed."
'''
_FURTHER = (
    "address",
    "carrier",
    "colour",
    "currency",
    "email",
    "note",
    "phone",
    "size",
    "voucher",
    "wrapping",
)


def learn(project: Project, seeds: list[int]) -> None:
    for seed in seeds:
        (project.root / f"recipes/seed{seed}.yaml").write_text(f"extends: default\ntrain: {{seed: {seed}}}\n")
        project.run("lm-assets", "build", f"seed{seed}/evaluation")
        lines = (project.root / f"outputs/seed{seed}/evaluation/shop_test.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines))
        for side in ("base", "trained"):
            plans = Counter(f"{row['fields']['wanted']}: {tools_called(row[side])}" for row in rows)
            success = mean(row[side]["score"] for row in rows)
            print(json.dumps({"seed": seed, "model": side, "success": success, "plans": plans}), flush=True)


def tools_called(prediction: dict[str, Any]) -> str:
    calls = (call for turn in prediction["messages"] for call in turn.get("tool_calls", ()))
    return " ".join(call["function"]["name"] for call in calls)


def write_larger_shop(project: Project) -> int:
    """Returns the tokens of its tools' definitions."""
    from transformers import AutoTokenizer
    from transformers.utils.chat_template_utils import get_json_schema

    tokenizer, path = AutoTokenizer.from_pretrained(project.root / MODEL), project.root / "larger.py"
    source, tokens = (project.root / "data/shop.py").read_text() + _LARGER_SHOP, 0
    for name in _FURTHER:
        if tokens < DEFINITION_TOKENS:
            path.write_text(source := source + _FURTHER_TOOL.format(name))
            shop = runpy.run_path(str(path))["LargerShop"]
            names = (name for name in dir(shop) if name[0] != "_" and name not in ("reset", "get_reward"))
            tools = (json.dumps(get_json_schema(getattr(shop, name))) for name in names)
            tokens = len(tokenizer.encode("\n".join(tools)))
    return tokens


def ours(project: Project, steps: int, precision: str) -> dict[str, Any]:
    """The loop leaves its first two steps untimed."""
    train = {"steps": steps, "batch_size": PROMPTS, "precision": precision}
    recipe = {
        "extends": "default",
        "objective": {"environment": "larger.py:LargerShop", "generations": GENERATIONS},
        "adapter": {"init": "default"},
        "train": train | {"checkpoint_every": steps, "keep_checkpoints": 1},
    }
    (project.root / "recipes/timed.yaml").write_text(json.dumps(recipe))
    project.run("lm-assets", "build", "timed/lora_adapter")
    manifest = json.loads((project.root / "outputs/timed/lora_adapter/manifest.json").read_text())
    state = checkpoints_of(Store(project.root), manifest["fingerprint"]).state(steps)
    figures = {
        name: mean(step[name] for step in state["figures"][2:]) for name in ("answer_tokens", "tool_calls")
    }
    return {"seconds": state["timed_seconds"] / (steps - 2), **figures}


def peer(steps: int, precision: str, micro_batch: int) -> dict[str, Any]:
    """Runs in the project's folder."""
    from contender import Clock, logged, peer_model, peer_settings
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import add_response_schema, qwen2_5_chat_template

    tokenizer, clock = AutoTokenizer.from_pretrained(MODEL), Clock()
    # TRL reads calls only for the templates that it knows. This one writes them as Qwen's does.
    template, tokenizer.chat_template = tokenizer.chat_template, qwen2_5_chat_template
    add_response_schema(tokenizer).chat_template = template
    rows = list(map(json.loads, Path("data/shop_tasks.jsonl").read_text().splitlines()))[: steps * PROMPTS]
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    work = {"model": MODEL, "trainer": "grpo", "lora": True, "precision": precision, "rate": 2e-5}
    work |= {"rows": rows, "batch": PROMPTS, "micro_batch": micro_batch}
    with tempfile.TemporaryDirectory() as scratch:
        options = GRPOConfig(
            **peer_settings(work, Path(scratch), GENERATIONS),
            num_generations=GENERATIONS,
            max_completion_length=TURNS * NEW_TOKENS,
            max_tool_calling_iterations=TURNS - 1,
            generation_kwargs={"use_cache": True},
        )
        trainer = GRPOTrainer(
            peer_model(work),
            args=options,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            environment_factory=runpy.run_path("larger.py")["LargerShop"],
            callbacks=[clock],
        )
        trainer.train()
    names = {"answer_tokens": "completions/mean_length", "tool_calls": "tools/call_frequency"}
    figures = {ours: mean(logged(trainer, theirs)[1:]) for ours, theirs in names.items()}
    return {"seconds": (clock.marks[-1] - clock.marks[0]) / (steps - 1), **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("learning", "speed", "peer"))
    parser.add_argument("--project", type=Path, required=True, help="a folder, which keeps what is built")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after untimed ones")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--micro-batch", type=int, default=2, help="the peer's")
    options = parser.parse_args()
    project = Project(options.project.resolve())
    if options.part == "peer":
        return print(json.dumps(peer(options.steps + 1, options.precision, options.micro_batch)))
    project.root.mkdir(parents=True, exist_ok=True)
    if not (project.root / "recipes/default.yaml").exists():
        project.run("lm-assets", "init", "--example", "agent")
    if options.part == "learning":
        return learn(project, options.seeds)
    project.run("lm-assets", "build", "calls/merged_model")
    print(f"The definitions have {write_larger_shop(project):,} tokens.")
    print("lm_assets:", own := ours(project, options.steps + 2, options.precision))
    arguments = [
        f"--{name}={getattr(options, name.replace('-', '_'))}"
        for name in ("steps", "precision", "micro-batch")
    ]
    printed = project.run(sys.executable, str(Path(__file__).resolve()), "peer", "--project=.", *arguments)
    print("TRL:", theirs := json.loads(printed.splitlines()[-1]))
    print(f"A step is {theirs['seconds'] / own['seconds']:.1f} times as fast.")


if __name__ == "__main__":
    main()
