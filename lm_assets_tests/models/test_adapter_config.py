"""The adapter_config.json of a result."""

import json


def test_layers_are_listed_in_one_order_whatever_the_hash_seed(project, in_process):
    result = project.recipe(adapter={"init": "default"}, train={"steps": 1}).build()
    layers = json.loads((result.path / "adapter_config.json").read_text())["target_modules"]
    assert len(layers) == 14
    assert layers == sorted(layers)
