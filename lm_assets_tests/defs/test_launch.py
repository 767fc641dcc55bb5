"""`lm-assets build` loads only the recipes that it is asked for."""

import dagster as dg
import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets.defs.launch import launch

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

BRIEF = {"adapter": {"init": "default"}, "data": {"limit": 6, "validation": 2}, "train": {"steps": 1}}
DEFAULT = {"recipe": "default"}
USES_OF_THE_DEFAULT = {
    "base": {"model": {"name": None, **DEFAULT}},
    "adapter": {"adapter": {"start_from": DEFAULT}},
    "teacher": {"objective": {"type": "distill", "teacher": DEFAULT}},
}


@pytest.mark.parametrize("use", USES_OF_THE_DEFAULT)
def test_a_recipe_is_built_from_the_default_recipe_whose_keys_have_no_prefix(project, monkeypatch, use):
    monkeypatch.setattr(LocalBackend, "warm_up", lambda *_: None)
    project.recipe(**BRIEF).recipe("child", **BRIEF | USES_OF_THE_DEFAULT[use])
    with dg.DagsterInstance.ephemeral() as instance:
        assert launch(instance, project.path, {"child": "lora_adapter"}, {})
        materialized = {key.to_user_string() for key in instance.get_asset_keys()}
    assert {"lora_adapter", "child/lora_adapter"} <= materialized
    assert project.to_build("child") == {}


@pytest.mark.slow
def test_a_threshold_fails_only_the_command_that_asks_for_its_recipe_alone_or_for_an_export(project):
    for name, most in (("bad", 0.001), ("good", 99)):
        project.recipe(name, **BRIEF, evaluation=[{"at_most": most}])
    with dg.DagsterInstance.ephemeral() as instance:
        assert launch(instance, project.path, {"bad": "evaluation", "good": "evaluation"}, {})
        assert not launch(instance, project.path, {"bad": "evaluation"}, {})
        assert not launch(instance, project.path, {"bad": "serving_adapter", "good": "serving_adapter"}, {})
    assert [path.parent.name for path in project.path.glob("outputs/*/serving_adapter")] == ["good"]
