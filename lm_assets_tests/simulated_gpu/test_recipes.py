"""Whole recipes on a simulated H100 and T4, against the same recipes on the CPU in fp32."""

from collections import namedtuple
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from lm_assets.backends.local import LocalBackend
from lm_assets.data.readers.finding import SAMPLES
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, Project, json_lines, losses, merged, run_here
from lm_assets_tests.serving.test_server import serving
from lm_assets_tests.simulated_gpu import H100, T4, simulated
from lm_assets_tests.training.sampled import GRPO, PROMPTS, REWARDS, stopping_often

pytestmark = pytest.mark.filterwarnings("ignore")
each_card = pytest.mark.parametrize("card", [H100, T4], ids=["H100", "T4"])

Run = namedtuple("Run", "project result gpu")
PAIRS = json_lines(SAMPLES / "order_pairs.jsonl")[:14]
THUMBS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if at % 2 else "rejected"], "label": bool(at % 2)}
    for at, pair in enumerate(PAIRS)
]
USUAL = {
    "adapter": {"init": "default"},
    "data": {"validation": 2},
    "train": {"steps": 4, "learning_rate": 1e-3, "checkpoint_every": 3, "validate_every": 4},
}
# Each case's rows, and its recipe.
CASES = {
    "eva": (ORDERS[:14], {"adapter": {"init": "eva"}, "train": {"learning_rate": "auto"}}),
    "full": (ORDERS[:14], {"adapter": None}),
    "experts": (ORDERS[:14], {"model": {"name": "experts"}}),
    "qlora": (ORDERS[:14], {"model": {"quantize": "4bit"}, "train": {"gradient_checkpointing": True}}),
    **{kind: (PAIRS, {"objective": {"type": kind}}) for kind in ("dpo", "ipo", "simpo", "orpo")},
    "kto": (THUMBS, {"objective": {"type": "kto"}}),
    "grpo": (PROMPTS, {"objective": GRPO}),
    "distill": (ORDERS[:14], {"objective": {"type": "distill", "teacher": "teacher"}}),
}


class Stop(Exception):
    pass


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    base = stopping_often(tmp_path_factory.mktemp("base"))

    def make(case, precision="auto"):
        project, (rows, recipe) = Project(tmp_path_factory.mktemp(case), base), CASES[case]
        project.write("data/rows.jsonl", rows)
        project.write("rewards.py", REWARDS)
        if case == "experts":
            tiny.save(project.path / "experts", "qwen3_moe")
        if case == "distill":
            tiny.save(project.path / "teacher", "granite", hidden_size=32)
        return project.recipe(**merged(merged(USUAL, recipe), {"train": {"precision": precision}}))

    return make


@pytest.fixture(scope="module")
def built(new_project):
    """Builds a case once for each card, and once for None, which is the CPU."""

    @cache
    def build(case, card):
        project = new_project(case, "auto" if card else "fp32")
        with pytest.MonkeyPatch.context() as patch, simulated(card) if card else nullcontext() as gpu:
            if not card:
                patch.setattr(LocalBackend, "run", run_here)
            return Run(project, project.build(), gpu)

    return build


@each_card
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_it_trains_as_the_cpu_does_and_waits_once_a_step(built, case, card):
    (_, result, gpu), expected = built(case, card), losses(built(case, None).result)
    assert result.metrics["device"] == f"1 x {card.name}"
    assert result.metrics["precision"] == ("bf16" if card is H100 else "fp16")
    assert bool(gpu.flash_calls) == (card is H100)
    assert not {"packing", "prefix trees"} & result.metrics["fallbacks"].keys()

    # Once rounding has changed a sampled token, two runs part.
    compared, tolerance = 1 if case == "grpo" else None, 0.01 if card is H100 else 0.002
    assert losses(result)["train"][:compared] == pytest.approx(expected["train"][:compared], rel=tolerance)
    validated = (dict(curves["validation"][:compared]) for curves in (losses(result), expected))
    assert next(validated) == pytest.approx(next(validated), rel=tolerance)

    # The last is left out, since it follows a checkpoint. KTO first reads its reference point.
    for waits in gpu.waits_by_step()[-3:-1]:
        besides_sampling = [wait for wait in waits if "lm_assets/inference/" not in wait]
        assert len(besides_sampling) == (2 if case == "kto" else 1), waits


@pytest.mark.slow
@pytest.mark.parametrize(("case", "card"), [("eva", H100), ("full", T4), ("qlora", T4), ("grpo", H100)])
def test_a_stopped_run_ends_on_the_same_weights(built, new_project, monkeypatch, case, card):
    whole, project = built(case, card).result, new_project(case)

    def save(*arguments, real=Checkpoints.save):
        real(*arguments)
        raise Stop

    with simulated(card):
        monkeypatch.setattr(Checkpoints, "save", save)
        with pytest.raises(Stop):
            project.build()
        monkeypatch.undo()
        resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 3
    assert losses(resumed) == losses(whole)
    (name,) = (path.name for path in whole.path.glob("*.safetensors"))
    torch.testing.assert_close(load_file(resumed.path / name), load_file(whole.path / name), atol=0, rtol=0)


@each_card
def test_it_serves_what_the_cpu_serves(built, card):
    project, question = built("eva", card).project, ORDERS[0]["prompt"]
    with serving(project, "default") as running:
        expected = running.text(question, max_tokens=3, temperature=0)
    with simulated(card) as gpu, serving(project, "default") as running:
        loaded = gpu.kernels.total()
        assert running.text(question, max_tokens=3, temperature=0) == expected
        sampled = running.ask(question, max_tokens=3, n=2, top_p=0.9, presence_penalty=1, seed=0)
    assert expected and len(sampled.choices) == 2
    assert gpu.kernels.total() > loaded


@each_card
def test_it_evaluates_and_merges(built, card):
    project, result, _ = built("eva", card)
    with simulated(card):
        scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
        project.build(asset="merged_model")
    assert scores["loss"]["trained"]["value"] == pytest.approx(result.metrics["val_loss"], rel=0.005)
