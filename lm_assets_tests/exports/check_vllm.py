"""Checks that vLLM's LoRA loader gives each layer of a `serving_adapter` the update that merging gives.

vLLM needs an environment of its own, so this is not among the tests:

    python -m lm_assets_tests.exports.check_vllm VLLM_ENVIRONMENT/bin/python
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from lm_assets_tests.exports.test_serving_adapter import served
from lm_assets_tests.project import Project

PLAIN = {"init": "default"}
ADAPTERS = {
    "llama": {"rank": 12},
    "qwen3": {"init": "pissa", "type": "rslora"},
    "qwen3_moe": PLAIN | {"ignore": ["experts", "gate"]},
    "llama4": PLAIN | {"targets": ["self_attn"]},
    **dict.fromkeys(("qwen3_5", "gemma3", "mistral3"), PLAIN | {"rank": 24}),
}
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def main(python, scratch):
    project = Project(scratch / "project", None)
    built = {kind: served(project, kind, **adapter) for kind, adapter in ADAPTERS.items()}
    asked = [
        (base, made.path, made.metrics["rank"], scratch / kind) for kind, (base, made, _) in built.items()
    ]
    command = [python, "-P", Path(__file__).with_name("vllm_load.py"), json.dumps(asked, default=str)]
    subprocess.run(command, env=os.environ | OFFLINE, check=True)
    for kind, (*_, expected) in built.items():
        assert expected
        torch.testing.assert_close(load_file(scratch / kind), expected, atol=1e-5, rtol=0)
        print(f"{kind}: {len(expected)} layers agree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the Python that has vLLM")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().python, Path(folder))
