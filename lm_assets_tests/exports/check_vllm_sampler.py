"""Trains and evaluates with a real vLLM server as the sampler, and checks that wrong options are refused.

vLLM needs an environment of its own, so this is not among the tests:

    python -m lm_assets_tests.exports.check_vllm_sampler VLLM_ENVIRONMENT/bin/python MODEL_FOLDER
"""

import argparse
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets_tests.exports.check_vllm import OFFLINE
from lm_assets_tests.project import Project, losses, run_here
from lm_assets_tests.training.sampled import GRPO, prompted

ENVIRONMENT = OFFLINE | {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
ADAPTER = {"init": "default", "rank": 8, "train_end_of_turn": False}
TRAIN = {"steps": 3, "batch_size": 2, "learning_rate": 2e-3}


@contextmanager
def serving(python, model, *options):
    """Gives the recipe's `sampler`. The `vllm` command itself does not start in the package `vllm-cpu`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, "-P", "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enforce-eager"]
    command += ["--served-model-name", "base", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-model-len", "256", *options]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True) as server:
        try:
            while not is_healthy(port):
                assert server.poll() is None, "vLLM did not start"
                time.sleep(1)
            yield {"url": f"http://127.0.0.1:{port}/v1", "name": "base"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def is_healthy(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def recipe(project, sampler, temperature=0.8, adapter=(), **changes):
    objective = GRPO | {"rewards": ["length.py:length"], "sampler": sampler, "temperature": temperature}
    project.write("length.py", "def length(messages, answer, row): return len(answer)")
    return prompted(project, objective, adapter=ADAPTER | dict(adapter), train=TRAIN, **changes)


def refused(project, fix):
    with pytest.raises(UserError, match=fix) as refusal:
        project.build()
    print(f"Refused: {refusal.value}")


def check_a_good_server(project, sampler):
    scored = [{"metric": "length.py:length", "max_new_tokens": GRPO["max_new_tokens"], "sampler": sampler}]
    gaps = losses(recipe(project, sampler, data={"validation": 2}, evaluation=scored).build())["sampler_gap"]
    print(*(line for line in project.log if "sampler's" in line), f"Each step's gap: {gaps}", sep="\n")
    assert max(gaps) < 0.15
    print("Evaluation:", project.build(asset="evaluation").metrics["results"]["validation"]["scores"])
    refused(recipe(project, sampler | {"name": "other"}), "set `name`")
    refused(recipe(project, sampler, adapter={"rank": 24}), "--max-lora-rank 32")


def main(python, model, scratch):
    LocalBackend.run, LocalBackend.warm_up = run_here, lambda *_: None
    project = Project(scratch / "project", model)
    with serving(python, model, "--enable-lora", "--logprobs-mode", "processed_logprobs") as sampler:
        check_a_good_server(project, sampler)
    with serving(python, model, "--enable-lora", "--lora-target-modules", "qkv_proj", "o_proj") as sampler:
        refused(recipe(project, sampler), "--logprobs-mode processed_logprobs")
        refused(recipe(project, sampler, 1), "ignores its layers down_proj, gate_proj, up_proj;")
    with serving(python, model) as sampler:
        refused(recipe(project, sampler, 1), "start it with `--enable-lora`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the Python that has vLLM")
    parser.add_argument("model", type=Path, help="the folder of a small Llama, such as SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.python, arguments.model.absolute(), Path(folder))
