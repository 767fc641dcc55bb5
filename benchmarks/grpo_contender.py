"""One trainer's turn at GRPO.

The peer samples, in its own time, and then learns from the answers that our turn left in `work["samples"]`.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from contender import (
    Clock,
    Work,
    main,
    our_network,
    our_run,
    peer_figures,
    peer_model,
    peer_settings,
)
from transformers import AutoTokenizer

GENERATIONS = 8
# A group's rewards are all but never equal, so no trainer can skip one.
REWARD = "def length(messages, answer, row): return len(answer) / 100"


def _samples(work: Work, step: int) -> list[Work]:
    return json.loads(Path(work["samples"], "samples", f"{step}.json").read_text())


def _timed_tokens(work: Work) -> int:
    steps = range(work["untimed"] + 1, len(work["rows"]) // work["batch"] + 1)
    timed = [sample for step in steps for sample in _samples(work, step)]
    return sum(len(work["rows"][sample["row"]]["input_ids"]) + len(sample["answer_ids"]) for sample in timed)


def ours(work: Work, rows: list[Work], scratch: Path) -> Work:
    from lm_assets.agents.players import Limits, SingleTurn
    from lm_assets.agents.scoring import Scorer
    from lm_assets.data.dataset.index import Prompt
    from lm_assets.evaluation.rewards import Reward
    from lm_assets.inference.generator import Generator
    from lm_assets.inference.sampler import LocalSampler
    from lm_assets.recipe.schema import Objective
    from lm_assets.training.objectives.grpo import Grpo
    from lm_assets.training.rollouts.collector import Collector
    from lm_assets.training.rollouts.sample_log import SampleLog

    tokenizer = AutoTokenizer.from_pretrained(work["model"])
    prompts = [
        Prompt(row["input_ids"], [{"role": "user", "content": ""}], None, {}, "", at)
        for at, row in enumerate(rows)
    ]
    network = our_network(work, longest := max(len(prompt.ids) for prompt in prompts) + work["new_tokens"])
    reward = Reward("reward.py:length", REWARD)
    settings = Objective(
        type="grpo", rewards=(reward.name,), generations=GENERATIONS, max_new_tokens=work["new_tokens"]
    )
    sampler = LocalSampler(Generator(network, [tokenizer.eos_token_id]))
    player = SingleTurn(sampler, tokenizer, Limits(work["new_tokens"], longest, settings.temperature))
    kept = SampleLog(Path(work["samples"]), None)
    kept.remove_after(0)  # An earlier turn's rollouts would be replayed, and not sampled.
    objective = Grpo(Collector(player, Scorer(settings, [reward]), network.group, 0), kept)
    examples = SimpleNamespace(prompt=prompts.__getitem__, max_length=longest)
    clock, figures = our_run(work, network, examples, scratch, objective)
    return {"speed": _timed_tokens(work) / clock.timed_seconds(work)} | figures


def peer(work: Work, rows: list[Work], scratch: Path) -> Work:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompts: list[list[int]], *arguments: Any, **options: Any) -> Any:
            _, *rest = super()._generate_single_turn(prompts, *arguments, **options)
            recorded = _samples(work, self.state.global_step + 1)
            if prompts != [rows[sample["row"]]["input_ids"] for sample in recorded]:
                raise SystemExit("The peer was not given our prompts.")
            return [sample["answer_ids"] for sample in recorded], *rest

    def length(completions: list[str], **_: Any) -> list[float]:
        return [len(answer) / 100 for answer in completions]

    tokenizer, clock = AutoTokenizer.from_pretrained(work["model"]), Clock()
    options = GRPOConfig(
        **peer_settings(work, scratch, GENERATIONS),
        num_generations=GENERATIONS,
        max_completion_length=work["new_tokens"],
        shuffle_dataset=False,
        pad_to_multiple_of=work.get("pad_to"),
        generation_kwargs={"use_cache": True},
    )
    prompts = Dataset.from_list([{"prompt": tokenizer.decode(row["input_ids"])} for row in rows])
    trainer = Replaying(
        peer_model(work), length, options, prompts, processing_class=tokenizer, callbacks=[clock]
    )
    trainer.train()
    return {"speed": _timed_tokens(work) / clock.timed_seconds(work)} | peer_figures(trainer)


if __name__ == "__main__":
    main(ours, peer)
