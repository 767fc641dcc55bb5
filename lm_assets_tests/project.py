"""A project folder to test in."""

import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch

from lm_assets.assets.kinds import open_graph
from lm_assets.cli.init import SCAFFOLD
from lm_assets.cli.main import main
from lm_assets.data.readers.finding import SAMPLES
from lm_assets.engine.builder import Builder
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.reports.inspection import Inspection
from lm_assets.reports.plan import plan
from lm_assets.store.shared import open_store
from lm_assets.worker.tasks.dispatch import run_task

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
ORDERS = [json.loads(line) for line in (SAMPLES / "orders.jsonl").read_text().splitlines()]


def program(*names):
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {names[0]} to run this test")


def path_without(name):
    return os.pathsep.join(folder for folder in os.get_exec_path() if not Path(folder, name).exists())


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


class Project:
    def __init__(self, path, model):
        self.path, self.model, self.log = path, model, []
        (path / "recipes").mkdir(parents=True)
        for name in ("dagster.yaml", "workspace.yaml"):
            shutil.copy(SCAFFOLD / name, path)

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def recipe(self, name="default", **changes):
        """Reads `data/` if there is one, and else the bundled orders."""
        own = (self.path / "data").exists()
        base = {
            "model": {"name": str(self.model)},
            "data": {"sources": ["data" if own else "bundled:orders.jsonl"], "validation": 0 if own else 16},
            "train": {"steps": 8, "batch_size": 4, "learning_rate": 0.005, "precision": "fp32"},
        }
        self.write(f"recipes/{name}.yaml", json.dumps(merged(base, changes)))
        return self

    def graph(self, name="default"):
        return open_graph(open_store(self.path), name)

    def build(self, name="default", asset=None):
        graph = self.graph(name)
        return self.build_node(graph.node(asset or graph.recipe.result_asset))

    def build_node(self, node):
        builder = Builder(node.store, self.log.append)
        builder.ensure([node])
        self.built = sorted(node.label for node in builder.built)
        return builder.results[node]

    def examples(self, name="default"):
        return list(Inspection(self.graph(name), self.log.append).examples())

    def removed(self, name="default"):
        return list(Inspection(self.graph(name), self.log.append).removed())

    def to_build(self, name="default"):
        return {
            entry["asset"] + (f"[{entry['partition']}]" if entry["partition"] else ""): entry["reason"]
            for entry in plan(self.graph(name))
            if entry["action"] == "build"
        }

    def manifest(self, asset, name="default"):
        return json.loads((self.path / "outputs" / name / asset / "manifest.json").read_text())

    def run(self, command, *arguments, status=0, folder=BIN):
        environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            [folder / command, *arguments],
            cwd=self.path,
            capture_output=True,
            text=True,
            env=environment,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def command(self, *arguments, status=0):
        """`lm-assets`, in this process."""
        out, err = io.StringIO(), io.StringIO()
        with chdir(self.path), redirect_stdout(out), redirect_stderr(err):
            assert main(list(arguments)) == status, err.getvalue()
        return out.getvalue() + (err.getvalue() if status else "")

    def materialize(self, selection="lora_adapter", *arguments, **options):
        return self.run("dagster", "asset", "materialize", "--select", selection, *arguments, **options)


def trained_text(tokenizer, example):
    """Each trained stretch, decoded."""
    stretches, previous = [], 0
    for token, on in zip(example["input_ids"], example["loss_mask"], strict=True):
        if on and not previous:
            stretches.append([])
        if on:
            stretches[-1].append(token)
        previous = on
    return [tokenizer.decode(stretch) for stretch in stretches]


def losses(result):
    return json.loads((result.path / "losses.json").read_text())


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def code_blocks(page, language, section=None):
    """A docs page's blocks in that language, in order. `section` keeps those under that `##` heading."""
    text = (ROOT / "docs" / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def reload_plainly(scratch, requests):
    exchange = scratch / "reload.json"
    exchange.write_text(json.dumps(requests, default=str))
    script = Path(__file__).with_name("plain_reload.py")
    environment = os.environ | {"HF_MODULES_CACHE": str(scratch / "modules"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-P", script, exchange], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(exchange.read_text())


def run_here(backend, job, log, processes=1):
    """Stands in for a worker, which takes seconds to start."""
    assert processes == 1
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return json.loads(json.dumps(run_task(pickle.loads(pickle.dumps(job)), ProcessGroup(device), log)))
