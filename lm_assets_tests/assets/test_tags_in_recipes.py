"""Wherever a recipe names a model, a tag works. The oracle is the same recipe with `{recipe: NAME}`."""

import pytest

from lm_assets.errors import UserError

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

SHORT = {"steps": 2}
USES = {
    "base": lambda model: {"model": {"name": model} if isinstance(model, str) else {"name": None, **model}},
    "start": lambda model: {"adapter": {"start_from": model}},
    "teacher": lambda model: {"objective": {"type": "distill", "teacher": model}},
    "answers": lambda model: {
        "data": {
            "sources": [
                "bundled:orders.jsonl",
                {"path": "bundled:sums.jsonl", "answered_by": model, "answers": {"max_new_tokens": 2}},
            ],
            "limit": 24,
        }
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(("use", "adapter"), [*((use, {"init": "default"}) for use in USES), ("base", None)])
def test_a_tag_gives_the_weights_that_its_recipe_gives_even_once_that_has_gone(project, use, adapter):
    project.recipe("first", train=SHORT, adapter=adapter).build("first")
    project.command("tag", "first", "prod")
    expected = project.recipe("second", train=SHORT, **USES[use]({"recipe": "first"})).build("second")
    (project.path / "recipes/first.yaml").unlink()
    for model in ("prod", {"recipe": "prod"}):
        result = project.recipe("third", train=SHORT, **USES[use](model)).build("third")
        weights = (own.manifest["files"]["adapter_model.safetensors"] for own in (result, expected))
        assert next(weights) == next(weights)


def test_a_tag_lends_its_template_and_its_tokenizer(project):
    project.recipe("first", train=SHORT, data={"template": "alpaca"}).build("first")
    project.command("tag", "first", "prod")
    expected = project.build("first", "training_set").metrics["digest"]
    assert project.recipe().build(asset="training_set").metrics["digest"] != expected
    for keys in ({"data": {"template": "prod"}}, {"model": {"tokenizer": "prod"}}):
        assert project.recipe(**keys).build(asset="training_set").metrics["digest"] == expected


def test_moving_the_tag_trains_again_and_a_whole_model_is_no_starting_adapter(project):
    project.recipe("first", train=SHORT).recipe("whole", train=SHORT, adapter=None).build("first")
    project.command("tag", "first", "prod")
    project.recipe("next", train=SHORT, model={"name": "prod"}).build("next")
    assert project.to_build("next") == {}
    project.build("whole")
    project.command("tag", "whole", "prod")
    assert "the model changed" in project.to_build("next")["base_weights"]
    with pytest.raises(UserError, match=r"`prod` is no adapter; use `model\.name: prod`"):
        project.recipe("next", adapter={"start_from": "prod"}).build("next")
