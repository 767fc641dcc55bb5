"""A threshold guards every way to ship a model, and stops nothing else."""

import json

import pytest

from lm_assets import api
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.serving.following import Following

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}
GOOD, BAD = 0.005, 1e-9


def guarded(project, rate, name="default"):
    """The loss must fall a little below the base's, which it does not at the rate BAD."""
    base = project.recipe("probe", adapter=PLAIN, train={"steps": 1}).build("probe").metrics["base_val_loss"]
    train = {"steps": 4, "learning_rate": rate}
    return project.recipe(name, adapter=PLAIN, train=train, evaluation=[{"at_most": base - 0.01}])


def test_tag_evaluates_first_and_refuses_a_model_that_fails_unless_forced(project):
    bad = guarded(project, BAD).build().fingerprint
    for ref in ("default", bad[:8]):
        assert "fails its thresholds (validation: loss is" in project.command("tag", ref, "prod", status=1)
    assert json.loads(project.command("tag", "--json")) == []
    project.command("tag", "--force", "default", "trial")
    assert "fails its thresholds" in project.command("tag", "trial", "prod", status=1)

    good = guarded(project, GOOD).build().fingerprint
    project.command("tag", "default", "prod")
    (project.path / "recipes/default.yaml").unlink()
    assert "fails its thresholds" in project.command("tag", bad[:8], "prod", status=1)
    assert api.load("lora_adapter", "prod", project.path).fingerprint == good


@pytest.mark.slow
def test_a_server_that_follows_a_recipe_keeps_the_last_model_that_passed(project):
    def serving(ref):
        return Following(open_project(project.path), ref, 2, project.log.append)

    bad = guarded(project, BAD).build().fingerprint
    for ref in ("default", bad[:8]):
        with pytest.raises(UserError, match=r"held back.*tag --force"):
            serving(ref)
    good = guarded(project, GOOD).build().fingerprint
    server = serving("default")
    guarded(project, BAD).build()
    assert server.current().fingerprint == serving("default").current().fingerprint == good

    better = guarded(project, 2 * GOOD).build().fingerprint
    assert server.current().fingerprint == good
    assert project.log[-1].endswith("has not been evaluated.")
    project.build(asset="evaluation")
    assert server.current().fingerprint == better
    project.command("tag", "--force", bad[:8], "trial")
    assert serving("trial").current().fingerprint == bad


def test_a_model_that_fails_can_still_be_talked_to_and_trained_further_but_gives_no_export(project):
    guarded(project, BAD, "parent").recipe("child", model={"name": None, "recipe": "parent"}, adapter=PLAIN)
    assert project.build("child").metrics["steps"] == 8
    assert project.graph("child").layout["base_weights"] == ["parent/lora_adapter"]
    project.command("chat", "parent", "--prompt", "Hi", "--max-tokens", "1")
    with pytest.raises(UserError, match="held back"):
        project.build("parent", "merged_model")
    assert not (project.path / "outputs/parent/merged_model").exists()


def test_a_variant_that_fails_is_marked_and_does_not_win(project):
    def swept(second):
        evaluation = [{}, {"name": "floor", "at_least": second}]  # The best loss is too low for this.
        sweep = {"train.learning_rate": [GOOD, 1e-6]}
        return (
            project.recipe("lr", adapter=PLAIN, evaluation=evaluation, sweep=sweep)
            .build("lr", "sweep")
            .metrics
        )

    free = swept(0)
    best, other = (float(row[1]) for row in free["table"][1:])
    assert free["winner"]["recipe"] == "lr-lr0.005"
    held = swept((best + other) / 2)
    assert held["winner"]["recipe"] == "lr-lr1e-06"
    assert [[row[0], row[2]] for row in held["table"]] == [
        *(["recipe", "thresholds"], ["lr-lr1e-06", "passed"], ["lr-lr0.005", "FAILED"])
    ]
    assert swept(99)["winner"] is None
