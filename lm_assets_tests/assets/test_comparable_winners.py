"""A sweep's winner is chosen by a figure that means the same for every variant."""

import pytest

from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PAIRS = {"data": {"sources": ["bundled:order_pairs.jsonl"], "validation": 24}, "objective": {"type": "dpo"}}
REWARDS = {"objective": {"type": "grpo", "rewards": ["f1"], "generations": 2, "max_new_tokens": 4}}


def swept(project, sweep, **others):
    project.recipe("s", adapter={"init": "default"}, train={"steps": 2}, sweep=sweep, **others)
    return project.build("s", "sweep").metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "sweep", "figure", "pick"),
    [
        (PAIRS, {"objective.beta": [0.01, 2]}, "val_accuracy", max),
        (PAIRS, {"objective.type": ["dpo", "ipo", "simpo"]}, "val_accuracy", max),
        (PAIRS, {"train.learning_rate": [1e-4, 1e-2]}, "val_loss", min),
        (REWARDS, {"objective.temperature": [0.5, 1]}, "val_reward", max),
    ],
    ids=["beta", "type", "rate", "grpo"],
)
def test_the_figure_is_one_that_the_swept_key_does_not_redefine(project, settings, sweep, figure, pick):
    metrics = swept(project, sweep, **settings)
    figures = [project.manifest("lora_adapter", row[0])["metrics"][figure] for row in metrics["table"][1:]]
    assert (metrics["chosen_by"], metrics["winner"]["score"]) == (figure, pick(figures))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep",
    [{"data.train_on": ["assistant", "all"]}, {"data.validation": [4, 8]}, {"model.tokenizer": ["a", "b"]}],
    ids=lambda sweep: min(sweep),
)
def test_losses_of_other_tokens_choose_no_winner_and_a_shared_score_does(project, sweep):
    tiny.tokenizer().save_pretrained(project.path / "a")
    tiny.tokenizer(adds_bos=True).save_pretrained(project.path / "b")
    metrics = swept(project, sweep)
    assert metrics["winner"] is None
    assert "cannot be compared" in metrics["warning"]
    project.write("test.jsonl", [{"prompt": "A tea?", "completion": row["completion"]} for row in ORDERS[:2]])
    scored = swept(project, sweep, evaluation=[{"source": "test.jsonl", "metric": "f1", "max_new_tokens": 2}])
    assert scored["chosen_by"] == "test f1"
