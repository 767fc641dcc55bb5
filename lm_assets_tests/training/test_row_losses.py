"""The loss of each visit to a row, as training computed it."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from lm_assets_tests.project import ORDERS, losses
from lm_assets_tests.training.test_loop import PLAIN
from lm_assets_tests.training.test_preferences import preferring

pytestmark = pytest.mark.usefixtures("in_process")


def visits(result):
    return np.load(result.path / "row_losses.npy")


def test_first_steps_losses_are_those_of_each_row_alone(project):
    project.write("data/a.jsonl", ORDERS[:6])
    train = {"steps": 2, "batch_size": 6, "micro_batch_tokens": 200}
    kept = visits(project.recipe(adapter=PLAIN, train=train).build())
    model, expected = AutoModelForCausalLM.from_pretrained(project.model), []
    for example in project.examples():
        ids, targets = torch.tensor(example["input_ids"]), torch.tensor(example["loss_mask"][1:]).bool()
        each = cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        expected.append(each[targets].sum().item())
    assert kept["step"].tolist() == [1] * 6 + [2] * 6
    assert np.sort(kept[:6], order="example")["loss"].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_preferences_losses_average_to_their_steps(project, kind):
    result = preferring(project, kind).build()
    means = visits(result)["loss"].reshape(4, 4).mean(1)
    assert means.tolist() == pytest.approx(losses(result)["train"], rel=1e-5)


def test_each_checkpoint_writes_only_its_new_visits(project):
    project.recipe(adapter=PLAIN, train={"checkpoint_every": 2}).build()
    sizes = [path.stat().st_size for path in project.path.glob(".lm_assets/runs/*/row_losses/*")]
    assert len(sizes) == 4 and max(sizes) - min(sizes) <= 1
