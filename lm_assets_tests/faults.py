"""Kills the main job at seeded moments, and checks that each rerun ends with the unbroken run's weights."""

import argparse
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from lm_assets.engine.node import with_upstream
from lm_assets.store.hashing import hash_file
from lm_assets_tests import tiny
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import BIN, Project

WEIGHTS = "outputs/default/lora_adapter/adapter_model.safetensors"
RECIPE = {"adapter": {"dropout": 0.1}, "train": {"steps": 30, "checkpoint_every": 3}}
STAGES = ("raw_corpus", "packed_shards", "training_set", "base_weights", "svd_checkpoint", "lora_adapter")
MOMENTS = ("start", *STAGES, "steps", "save", "end")
"""`steps` is the part of lora_adapter from its first checkpoint on, and `end` follows its publishing."""


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Faults:
    def __init__(self, folder, model, seed):
        self.folder, self.model, self.chance = folder, model, random.Random(seed)
        self.whole = Project(folder / "whole", model).recipe(**RECIPE)
        scout = Project(folder / "scout", model).recipe(**RECIPE)
        scout.build(asset="training_set")  # What follows it is named by what it holds.
        nodes = with_upstream([scout.graph().node("lora_adapter")])
        self.fingerprints = {node.asset: node.fingerprint for node in nodes}
        self.lengths, command, last = Counter(), self.start(self.whole), time.monotonic()
        while command.poll() is None:
            time.sleep(0.002)
            self.lengths[self.moment(self.whole)] += -last + (last := time.monotonic())
        assert command.returncode == 0, (self.whole.path / "log").read_text()
        self.weights = hash_file(self.whole.path / WEIGHTS)

    def start(self, project):
        with (project.path / "log").open("w") as log:
            command = [BIN / "dagster", "asset", "materialize", "--select", "lora_adapter"]
            return psutil.Popen(command, cwd=project.path, stdout=log, stderr=log, start_new_session=True)

    def moment(self, project):
        """Where a run is, going by its files."""
        root, trained = f"{project.path}/.lm_assets", self.fingerprints["lora_adapter"]
        if os.path.exists(f"{root}/results/lora_adapter/{trained}"):
            return "end"
        with suppress(FileNotFoundError):
            if saved := os.listdir(f"{root}/runs/{trained}/checkpoints"):
                return "save" if any(name.startswith(".step") for name in saved) else "steps"
        drafted = (stage for stage in STAGES if os.path.exists(f"{root}/drafts/{self.fingerprints[stage]}"))
        return next(drafted, "between" if os.path.exists(f"{root}/results") else "start")

    def new_project(self, first):
        """It has the unbroken run's results from before `first`."""
        project = Project(Path(tempfile.mkdtemp(dir=self.folder), "project"), self.model).recipe(**RECIPE)
        for stage in STAGES[: STAGES.index(first) if first in STAGES else 0 if first == "start" else -1]:
            folder = Path(".lm_assets/results", stage)
            shutil.copytree(self.whole.path / folder, project.path / folder)
        return project

    def kill(self, project, moment):
        """Returns where it really was. The kill takes either all its processes, or the command alone."""
        command = self.start(project)
        while self.moment(project) != moment and command.poll() is None:
            time.sleep(0.0003)
        if moment == "save":
            time.sleep(self.chance.uniform(0, 0.8 * self.lengths["steps"]))
            while self.moment(project) not in ("save", "end") and command.poll() is None:
                time.sleep(0.0003)
        else:
            time.sleep(self.chance.uniform(0, 0.8 * self.lengths[moment]))
        if command.poll() is not None:
            return "missed"
        os.killpg(command.pid, signal.SIGSTOP)
        found, workers = self.moment(project), command.children(recursive=True)
        if moment == "save" or self.chance.random() < 0.5:
            os.killpg(command.pid, signal.SIGKILL)
        else:
            command.kill()
            os.killpg(command.pid, signal.SIGCONT)
        command.wait()
        eventually(lambda: all(map(gone, workers)), 30)
        for result in [*project.path.glob(".lm_assets/results/*/*"), *project.path.glob("outputs/*/[!.]*")]:
            files = json.loads((result / "manifest.json").read_text())["files"]
            assert all(hash_file(result / name) == file["sha256"] for name, file in files.items()), result
        return found

    def finish(self, project):
        assert "is whole" in project.command("verify")
        output = project.materialize().stdout
        assert hash_file(project.path / WEIGHTS) == self.weights, project.path
        return output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="and more, until each stage has had one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a Hub id or folder; default: a tiny random Llama")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults = Faults(Path(scratch), options.model or tiny.save(Path(scratch, "model")), options.seed)
        hits = Counter()
        while hits.total() < options.kills or not all(hits[moment] for moment in MOMENTS):
            moment = min(MOMENTS, key=hits.__getitem__)
            project = faults.new_project(moment)
            if (found := faults.kill(project, moment)) != "missed":
                faults.finish(project)
                hits[found] += 1
                print(f"Kill {hits.total()}, in {found}: the rerun has the same weights.", flush=True)
        print(f"All {hits.total()} reruns are bit-identical: {dict(hits)}")


if __name__ == "__main__":
    main()
