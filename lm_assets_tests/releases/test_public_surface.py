"""What docs/store.md calls public, as a696519 had it."""

import inspect
import json
import subprocess
import sys

import pytest

from lm_assets import api
from lm_assets.cli.main import parser
from lm_assets.defs.history import History
from lm_assets.errors import UserError

COMMANDS = [
    "init folder --example eva",
    "plan r --json --estimate",
    "inspect r --json --removed --limit 2",
    "chat r --prompt p --system s --base --max-tokens 2",
    "compare a b --plot p.png --json",
    "trace r --json",
    "verify",
    "gc --delete",
]
FUNCTIONS = {
    "build": {"asset": None, "recipe": "default", "project": "."},
    "load": {"asset": inspect.Parameter.empty, "recipe": "default", "project": "."},
    "load_model": {"recipe": "default", "project": "."},
    "definitions": {"project": "."},
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_is_still_taken(command):
    assert parser().parse_args(command.split()).command == command.split()[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_keeps_its_arguments(name):
    now = [(key, own.default) for key, own in inspect.signature(getattr(api, name)).parameters.items()]
    assert now[: len(FUNCTIONS[name])] == list(FUNCTIONS[name].items())


def test_asset_check_and_sensor_names_stand(project):
    project.recipe(hub={"repo": "us/it"}, evaluation=[{"at_most": 9}]).recipe("all-weights", adapter=None)
    definitions = api.definitions(project.path)
    graph = definitions.resolve_asset_graph()
    assets = ["base_weights", "raw_corpus", "packed_shards", "training_set", "evaluation", "gguf_model"]
    adapted = ["svd_checkpoint", "lora_adapter", "merged_model", "serving_adapter", "hub_upload"]
    assert {key.to_user_string() for key in graph.get_all_asset_keys()} >= {
        *(*assets, *adapted, *(f"all-weights/{asset}" for asset in (*assets, "trained_model")))
    }
    assert {key.name for key in graph.asset_check_keys} >= {
        *(
            "rejected_share",
            "truncated_share",
            "duplicates",
            "validation_overlap",
            "no_target",
            "validation_at_most",
        )
    }
    assert {sensor.name for sensor in definitions.sensors} == {
        "default_follow_files",
        "all__weights_follow_files",
    }
    assert History.__module__ in (project.path / "dagster.yaml").read_text()


def test_a_results_inputs_are_the_fingerprints_of_the_outputs_that_it_came_from(project, in_process):
    with pytest.raises(UserError):
        api.load("lora_adapter", project=project.recipe(train={"steps": 1}).path)
    result = api.build(project=project.path)
    assert json.loads((result.path / "manifest.json").read_text()) == result.manifest
    assert result.manifest["inputs"] == {
        asset: api.load(asset, project=project.path).fingerprint
        for asset in ("base_weights", "training_set", "svd_checkpoint")
    }


@pytest.mark.slow
def test_importing_the_shared_llama_registers_it():
    code = "import lm_assets.models.shared_llama, transformers as t; t.AutoConfig.for_model('shared_llama')"
    assert subprocess.call([sys.executable, "-c", code]) == 0
