"""GRPO, against TRL's trainer on the same samples, and against itself however a run is cut."""

import runpy

import pytest
import torch
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

from lm_assets.assets.model.trained import LoraAdapter
from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets_tests.project import Project, json_lines, losses, run_here
from lm_assets_tests.training.sampled import (
    GRPO,
    PROMPTS,
    assert_gradients,
    prompted,
    stopping_often,
    trl_step,
    watch_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore")

HELD_OUT = {"validation": 2}
SAVED = {"steps": 4, "checkpoint_every": 2, "keep_checkpoints": "all"}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", stopping_often(tmp_path / "base"))


def samples(result):
    return json_lines(result.path / "samples.jsonl")


def rewound(project, result):
    """As if it had been killed after its first checkpoint."""
    _, *later = sorted(project.path.glob(".lm_assets/runs/*/checkpoints/*"))
    for path in (*(checkpoint / "state.json" for checkpoint in later), result.path / "manifest.json"):
        path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"beta": 0.5, "temperature": 0.7}, {"beta": 0.5, "temperature": 0.7}),
        (
            {"normalize": "constant", "scale_rewards": False},
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
    ],
)
def test_loss_and_gradients_are_those_of_trl(project, in_process, monkeypatch, ours, theirs):
    steps, names, weights = watch_steps(monkeypatch), ["vowels", "short"], [1, 0.5]
    objective = GRPO | ours | {"rewards": [f"rewards.py:{name}" for name in names], "reward_weights": weights}
    result = prompted(project, objective, adapter=None, train={"steps": 2, "micro_batch_tokens": 64}).build()
    last = [sample for sample in samples(result) if sample["step"] == 2]
    assert {sample["cut_off"] for sample in last} == {True, False}
    assert 0 < losses(result)["equal_groups"][1] < 1
    prompts = {example["row"]: example["input_ids"] for example in project.examples()}
    functions = runpy.run_path(str(project.path / "rewards.py"))

    def answers(asked):
        left = {
            tuple(ids): [s["answer_ids"] for s in last if s["row"] == row] for row, ids in prompts.items()
        }
        return [left[tuple(ids)].pop() for ids in asked], None, None

    def reward(name):
        def scores(prompts, completion_ids, even, **_):
            texts = [next(s["answer"] for s in last if s["answer_ids"] == ids) for ids in completion_ids]
            return [
                functions[name](*own[:2], {"even": own[2]}) for own in zip(prompts, texts, even, strict=True)
            ]

        return scores

    settings = {"num_generations": 3, "max_completion_length": 8, "reward_weights": weights} | theirs
    rows = [PROMPTS[sample["row"] - 1] for sample in last[::3]]
    start = (project.model, result, steps[1].weights, rows, answers, settings)
    loss, gradients = trl_step(GRPOTrainer, GRPOConfig, *start, reward_funcs=[*map(reward, names)])
    assert losses(result)["train"][1] == pytest.approx(loss, abs=1e-5)
    assert_gradients(steps[1].gradients, gradients)
    assert losses(result)["reward"][1] == pytest.approx(sum(sample["reward"] for sample in last) / 12)


def test_a_resumed_run_ends_bit_identical(project, in_process):
    unbroken = prompted(project, GRPO | {"beta": 0.1}, data=HELD_OUT, train=SAVED).build()
    files = ("adapter_model.safetensors", "samples.jsonl", "losses.json")
    before = [(unbroken.path / name).read_bytes() for name in files]
    rewound(project, unbroken)
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 2
    assert [(resumed.path / name).read_bytes() for name in files] == before
    assert losses(resumed)["kl"][0] == pytest.approx(0, abs=1e-9) and losses(resumed)["kl"][-1] > 1e-5


@pytest.mark.slow
def test_two_sharded_processes_in_small_micro_batches_train_as_one_does(project, tmp_path, monkeypatch):
    objective, train = GRPO | {"beta": 0.1}, {"steps": 3, "batch_size": 3, "learning_rate": 1e-3}
    with monkeypatch.context() as patched:
        patched.setattr(LocalBackend, "run", run_here)
        alone = Project(tmp_path / "one", project.model)
        one = prompted(alone, objective, adapter=None, data=HELD_OUT, train=train).build()
    train |= {"processes": 2, "sharding": "fsdp", "micro_batch_tokens": 30}
    two = prompted(project, objective, adapter=None, data=HELD_OUT, train=train).build()
    assert (two.fingerprint, two.metrics["processes"]) == (one.fingerprint, 2)
    assert samples(two) == samples(one)
    for name in ("train", "kl"):
        assert losses(two)[name] == pytest.approx(losses(one)[name], abs=1e-5)
    assert [two.metrics[key] for key in ("val_reward", "held_out")] == [
        one.metrics["val_reward"],
        one.metrics["held_out"],
    ]
    weights = {k: v for file in two.path.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(weights, load_file(one.path / "model.safetensors"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_reward_rises_and_the_best_and_worst_are_shown(tmp_path, in_process, kind):
    project = Project(tmp_path / "project", stopping_often(tmp_path / "base", kind))
    train = {"steps": 12, "learning_rate": 0.02}
    result = prompted(
        project, GRPO | {"generations": 8}, adapter=None, data={"validation": 4}, train=train
    ).build()
    assert result.metrics["val_reward"] > 1.5 * result.metrics["base_val_reward"]
    shown, rewards = LoraAdapter().metadata(project.graph(), result), [s["reward"] for s in samples(result)]
    assert len(rewards) == 12 * 4 * 8
    assert [shown[f"{end}_samples"].value[0]["reward"] for end in ("best", "worst")] == [
        max(rewards),
        min(rewards),
    ]


def test_groups_with_equal_rewards_get_no_pass(project, in_process):
    prompted(project, GRPO, train={"steps": 2}).write("data/prompts.jsonl", PROMPTS[1::2])
    result = project.build()
    assert result.metrics["computed_tokens"] == 0 < result.metrics["tokens"]
    assert (losses(result)["train"], losses(result)["equal_groups"]) == ([0, 0], [1, 1])


def test_the_model_is_keyed_by_the_rewards_source_and_the_rows_fields(project, in_process):
    first = prompted(project, GRPO, train={"steps": 1}).build().fingerprint
    project.write("data/prompts.jsonl", [row | {"even": True} for row in PROMPTS])
    second = project.build().fingerprint
    project.write("rewards.py", "def vowels(messages, answer, row): return len(answer)")
    assert len({first, second, project.build().fingerprint}) == 3
    (project.path / "rewards.py").rename(project.path / "moved.py")
    assert not project.recipe(
        objective=GRPO | {"rewards": ["moved.py:vowels"]}, adapter={"init": "default"}, train={"steps": 1}
    ).to_build()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("1 / (row['prompt'] != 'What is 4?')", "fails on the answer .* .ZeroDivisionError"),
        ("float('nan') if row['prompt'] == 'What is 4?' else 1", "gives nan"),
        ("None if row['prompt'] == 'What is 4?' else 1", "gives None"),
    ],
)
def test_a_bad_reward_stops_the_run_and_names_the_row(project, in_process, body, said):
    prompted(project, GRPO).write("rewards.py", f"def vowels(messages, answer, row): return {body}")
    with pytest.raises(UserError, match=f"data/prompts.jsonl, row 5: the reward `rewards.py:vowels` {said}"):
        project.build()


@pytest.mark.parametrize(
    ("objective", "said"),
    [
        ({"rewards": []}, "objective.rewards: is required"),
        ({"rewards": ["gsm8"]}, "did you mean `gsm8k`"),
        ({"rewards": ["gsm8k"]}, r"prompts.jsonl, row 1, .*: has no answer for the reward `gsm8k`"),
        ({"rewards": ["rewards.py:long"]}, "has no function `long`; it has vowels, short"),
        ({"rewards": ["gone.py:long"]}, "`gone.py` cannot be read"),
        ({"reward_weights": [1, 2]}, "one weight for each"),
        ({"generations": 1}, "objective.generations"),
        ({"on_policy": True}, "objective.on_policy: has no effect"),
    ],
)
def test_refusals(project, in_process, objective, said):
    with pytest.raises(UserError, match=said):
        prompted(project, GRPO | objective).build()


def test_a_rule_rewards_and_is_the_default_evaluation(project, in_process):
    objective = GRPO | {"rewards": ["exact_match"], "max_new_tokens": 1, "temperature": 0.01}
    prompted(project, objective, data=HELD_OUT, train={"steps": 3})
    project.write("data/prompts.jsonl", [row | {"answer": "never"} for row in PROMPTS])
    said = {sample["row"]: sample["answer"] for sample in samples(project.build())}
    row = next(row for row, text in said.items() if text.strip())
    answers = [own | {"answer": said[row] if at == row else "never"} for at, own in enumerate(PROMPTS, 1)]
    project.write("data/prompts.jsonl", answers)
    assert list(project.build(asset="evaluation").metrics["results"]["validation"]["scores"]) == ["accuracy"]
    prompted(project, objective, train={"steps": 3}).write("data/prompts.jsonl", answers)
    assert {sample["row"] for sample in samples(project.build()) if sample["reward"]} == {row}
