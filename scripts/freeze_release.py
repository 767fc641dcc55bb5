"""Makes the small projects that the tests keep of a release. Run it with that release installed.

It drives the commands alone, in a temporary folder, and writes lm_assets_tests/releases/COMMIT_NAME.tar.xz
for each project. An archive has `project/`, and in `finished/` what the release made of each stopped run.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_assets_tests import storage, tiny
from lm_assets_tests.chat_server import ChatServer
from lm_assets_tests.project import ORDERS, json_lines

SAMPLES = Path(tiny.SAMPLES)
FOLDER = Path("/tmp/frozen")
ARCHIVES = Path(__file__).parent.parent / "lm_assets_tests/releases"
COMMAND = [sys.executable, str(Path(sys.executable).with_name("lm-assets"))]
MATERIALIZE = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "lm_assets.definitions"]
STORE = "s3://models/store"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
REWARD = "def vowels(messages, answer, row):\n    return sum(map(answer.count, 'aeiou')) / 10\n"
LONG = {"steps": 60, "learning_rate": 0.001, "checkpoint_every": 10}
DPO = {"data": {"sources": ["data/pairs.jsonl"]}, "objective": {"type": "dpo"}, "evaluation": []}
GRPO = {
    "objective": {"type": "grpo", "rewards": ["rewards.py:vowels"], "generations": 2, "max_new_tokens": 4},
    "adapter": {"init": "default"},
    "evaluation": [],
}


def recipes(server: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Each of these extends `default`. Those named `stopped...` are stopped after their first checkpoint."""
    return {
        "full": {
            "data": {
                "sources": ["data/orders", {"path": "data/notes.txt", "weight": 1.5}],
                "template": "chatml",
                "max_length": 96,
            },
            "adapter": None,
        },
        "dpo": DPO | {"model": {"recipe": "default"}},
        "grpo": GRPO,
        "taught": {
            "data": {
                "sources": [
                    {"path": "data/orders/a.jsonl", "answered_by": server | {"retries": 0}},
                    {"path": "data/table.csv", "columns": {"prompt": "said", "completion": "ticket"}},
                ]
            },
        },
        "race": {
            "adapter": {"init": "default"},
            "sweep": {"train.learning_rate": [0.001, 0.003, 0.01, 0.03]},
            "halving": {"at": [3], "keep": [2]},
            "evaluation": [],
        },
        "heir": {"model": {"recipe": "race-winner"}, "adapter": {"init": "default"}},
        "stopped": {
            "data": {"template": "own.jinja", "system": "Be brief."},
            "adapter": {"dropout": 0.1},
            "train": {"steps": 60, "checkpoint_every": 10},
        },
        "stopped_dpo": DPO | {"train": LONG},
        "stopped_grpo": GRPO | {"train": LONG},
    }


def run(project: Path, *arguments: str) -> None:
    subprocess.run([*COMMAND, *arguments], cwd=project, check=True)


def write_project(project: Path, version: dict[str, int], others: dict[str, dict[str, Any]]) -> None:
    run(FOLDER, "init", str(project))
    shutil.rmtree(project / "data")
    (project / "data/orders").mkdir(parents=True)
    tiny.save(project / "model", hidden_size=32, intermediate_size=64)
    files = {f"orders/{name}": ORDERS[20 * at : 20 * at + 20] for at, name in enumerate("abc")}
    files |= {"test": ORDERS[60:63], "pairs": json_lines(SAMPLES / "order_pairs.jsonl")[:48]}
    for name, rows in files.items():
        (project / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (project / "data/notes.txt").write_text("\n\n".join(row["prompt"] for row in ORDERS[70:90]))
    table = [f'"{row["prompt"]}","{row["completion"]}"\n' for row in ORDERS[90:110]]
    (project / "data/table.csv").write_text("said,ticket\n" + "".join(table))
    (project / "own.jinja").write_text(TEMPLATE)
    (project / "rewards.py").write_text(REWARD)
    default = version | {
        "model": {"name": "model"},
        "data": {"sources": ["data/orders"]},
        "adapter": {"rank": 4},
        "train": {"steps": 8, "batch_size": 4, "precision": "fp32"},
        "evaluation": [
            {"at_most": 20},
            {"source": "data/test.jsonl", "metric": "exact_match", "max_new_tokens": 4},
        ],
    }
    (project / "recipes/default.yaml").write_text(json.dumps(default, indent=2))
    for name, recipe in others.items():
        (project / f"recipes/{name}.yaml").write_text(json.dumps({"extends": "default"} | recipe, indent=2))


def stop_a_run(project: Path, recipe: str, checkpoints: Callable[[], set[str]]) -> None:
    before = checkpoints()
    command = subprocess.Popen([*COMMAND, "build", recipe], cwd=project)
    while command.poll() is None and not checkpoints() - before:
        time.sleep(0.002)
    command.send_signal(signal.SIGTERM)
    if not command.wait():
        sys.exit(f"`{recipe}` ended before it could be stopped.")


def hide_the_machine(project: Path) -> None:
    """A stopped run's stack trace names Python's folders. A name of equal length leaves SQLite whole."""
    for folder in (sys.base_prefix, sys.prefix, str(Path(tiny.__file__).parent.parent)):
        hidden = b"/x".ljust(len(folder), b"_")
        for path in filter(Path.is_file, (project / ".dagster").rglob("*")):
            path.write_bytes(path.read_bytes().replace(folder.encode(), hidden))


def pack(archive: Path, project: Path, stopped: list[str], bucket: Path | None = None) -> None:
    hide_the_machine(project)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(project, "project")
        if bucket:
            packed.add(bucket, "bucket")
        for recipe in stopped:
            run(project, "build", recipe)
            for name in ("adapter_model.safetensors", "losses.json", "chat_template.jinja"):
                packed.add(project / f"outputs/{recipe}/lora_adapter/{name}", f"finished/{recipe}/{name}")


def freeze_on_disk(archive: Path, version: dict[str, int]) -> None:
    project = FOLDER / archive.name.partition(".")[0]
    with ChatServer(lambda prompt: prompt.upper()) as server:
        write_project(project, version, others := recipes(server.model))
        for target in ("merged_model", "full", "grpo", "taught", "race", "heir"):
            run(project, "build", target)
    subprocess.run([*MATERIALIZE, "--select", "dpo/evaluation"], cwd=project, check=True)
    run(project, "build", "--set", "adapter.rank=2")
    for ref, tag in (("full", "prod"), ("default", "prod"), ("grpo", "next")):
        run(project, "tag", ref, tag)
    for recipe in (stopped := [name for name in others if name.startswith("stopped")]):
        stop_a_run(project, recipe, lambda: set(map(str, project.glob(".lm_assets/runs/*/*/step-*"))))
    pack(archive, project, stopped)


def freeze_on_s3(archive: Path) -> None:
    project, objects = FOLDER / "shared", FOLDER / "objects"
    write_project(project, {"version": 2}, {"stopped": recipes({})["stopped"]})
    (project / "lm_assets.yaml").write_text(f"store: {STORE}\n")
    with storage.bucket(FOLDER / "s3") as server:
        run(project, "build", "evaluation")
        run(project, "tag", "default", "prod")
        stop_a_run(project, "stopped", lambda: set(server.files.glob(f"{STORE}/runs/**/state.json")))
        server.files.get(f"{STORE}/", str(objects), recursive=True)
        pack(archive, project, ["stopped"], objects)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release that is installed")
    commit = parser.parse_args().commit
    os.environ |= {"DAGSTER_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    FOLDER.mkdir()
    freeze_on_disk(ARCHIVES / f"{commit}_v1.tar.xz", {})
    freeze_on_disk(ARCHIVES / f"{commit}_v2.tar.xz", {"version": 2})
    freeze_on_s3(ARCHIVES / f"{commit}_s3.tar.xz")


if __name__ == "__main__":
    main()
