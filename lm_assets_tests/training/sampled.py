"""Shared by the tests of the objectives that sample, or that have a teacher."""

from types import SimpleNamespace

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

from lm_assets.training.optim.parameters import TrainableParameters
from lm_assets_tests import tiny

PROMPTS = [{"prompt": "What is " + "twice " * (n % 4) + f"{n}?", "even": n % 2 == 0} for n in range(12)]
REWARDS = """
def vowels(messages, answer, row):
    return sum(map(answer.count, "aeiou")) if row["even"] else 0.1

def short(messages, answer, row):
    return -len(answer) / len(messages[-1]["content"]) if row["even"] else 0
"""
GRPO = {"type": "grpo", "rewards": ["rewards.py:vowels"], "generations": 3, "max_new_tokens": 8}


def stopping_often(folder, kind="llama", **overrides):
    """A model whose sampled answers differ in length."""
    tiny.save(folder, kind, **overrides)
    GenerationConfig(eos_token_id=[0, *range(400, 450)]).save_pretrained(folder)
    return folder


def prompted(project, objective, **changes):
    project.write("data/prompts.jsonl", PROMPTS)
    project.write("rewards.py", REWARDS)
    return project.recipe(**{"objective": objective, "adapter": {"init": "default"}} | changes)


def watch_steps(monkeypatch):
    """Each step's weights and gradients, for a run in this process."""
    steps, clip = [], TrainableParameters.clip_grad_norm

    def watched(self, most):
        weights = {name: held.detach().clone() for name, held in self.local.items()}
        steps.append(
            SimpleNamespace(weights=weights, gradients={n: p.grad.clone() for n, p in self.local.items()})
        )
        return clip(self, most)

    monkeypatch.setattr(TrainableParameters, "clip_grad_norm", watched)
    return steps


def trl_step(trainer_class, config_class, base, result, weights, rows, answers, settings, **arguments):
    """TRL's loss and gradients for one step from these weights, where its sampling gives `answers`."""
    tokenizer, gradients = AutoTokenizer.from_pretrained(result.path), {}
    model = AutoModelForCausalLM.from_pretrained(base)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update({name: p.grad.clone() for name, p in model.named_parameters()})

    config = config_class(
        output_dir=str(base.parent / "trl"),
        max_steps=1,
        per_device_train_batch_size=len(rows) * settings.get("num_generations", 1),
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    asked = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    trainer = trainer_class(
        model=model,
        args=config,
        train_dataset=Dataset.from_list(asked),
        processing_class=tokenizer,
        callbacks=[Watcher()],
        **arguments,
    )
    trainer._generate_single_turn = lambda prompts, *_, **__: answers(prompts)
    return trainer.train().training_loss, gradients


def assert_gradients(ours, theirs):
    assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
