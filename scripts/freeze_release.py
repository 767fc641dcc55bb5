"""Makes the small project that the tests keep of a release. Run it with that release installed.

It drives the commands alone, in /tmp/frozen, and writes lm_assets_tests/releases/COMMIT.tar.xz.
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
from pathlib import Path

from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

FOLDER = Path("/tmp/frozen")
PROJECT = FOLDER / "project"
MATERIALIZE = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "lm_assets.definitions"]
SMALL = {"hidden_size": 32, "intermediate_size": 64}
RECIPES = {
    "default": {
        "model": {"name": "model"},
        "data": {"sources": ["data/orders"], "validation": 6},
        "adapter": {"rank": 4},
        "train": {"steps": 8, "batch_size": 4, "learning_rate": 0.005, "precision": "fp32"},
        "evaluation": [{}, {"source": "data/test.jsonl", "metric": "exact_match", "max_new_tokens": 4}],
    },
    "full": {
        "extends": "default",
        "data": {
            "sources": ["data/orders", {"path": "data/notes.txt", "weight": 1.5}],
            "template": "chatml",
            "allow_bad_rows": 0.1,
            "max_length": 96,
        },
        "adapter": None,
    },
    "chained": {
        "extends": "default",
        "model": {"recipe": "default"},
        "data": {"template": "own.jinja"},
        "adapter": {"init": "default"},
    },
    "stopped": {
        "extends": "default",
        "data": {"validation": 0.2},
        "adapter": {"dropout": 0.1},
        "train": {"steps": 40, "learning_rate": 0.001, "checkpoint_every": 10},
    },
}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_project() -> None:
    subprocess.run([sys.executable, Path(sys.executable).with_name("lm-assets"), "init", PROJECT], check=True)
    shutil.rmtree(PROJECT / "data")
    (PROJECT / "data/orders").mkdir(parents=True)
    tiny.save(PROJECT / "model", **SMALL)
    for name, start in (("orders/a", 0), ("orders/b", 20), ("orders/c", 40), ("test", 60)):
        rows = ORDERS[start : start + (3 if name == "test" else 20)]
        (PROJECT / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (PROJECT / "data/notes.txt").write_text("\n\n".join(row["prompt"] for row in ORDERS[70:90]))
    (PROJECT / "own.jinja").write_text(TEMPLATE)
    for name, recipe in RECIPES.items():
        (PROJECT / f"recipes/{name}.yaml").write_text(json.dumps(recipe, indent=2))


def stop_a_run() -> None:
    command = subprocess.Popen([*MATERIALIZE, "--select", "stopped/lora_adapter"], cwd=PROJECT)
    while not any(PROJECT.glob(".lm_assets/runs/*/checkpoints/step-*")):
        time.sleep(0.002)
    command.send_signal(signal.SIGTERM)
    if not command.wait():
        sys.exit("The run ended before it could be stopped.")


def hide_the_machine() -> None:
    """The stopped run's stack trace names Python's folder. A name of equal length leaves SQLite whole."""
    folder = sys.base_prefix.encode()
    for path in filter(Path.is_file, (PROJECT / ".dagster").rglob("*")):
        path.write_bytes(
            path.read_bytes().replace(folder, b"/python".ljust(len(folder), b"_")[: len(folder)])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release that is installed")
    archive = Path(__file__).parent.parent / f"lm_assets_tests/releases/{parser.parse_args().commit}.tar.xz"
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    write_project()
    for selection in ("evaluation", "full/trained_model", "chained/lora_adapter"):
        subprocess.run([*MATERIALIZE, "--select", selection], cwd=PROJECT, check=True)
    stop_a_run()
    hide_the_machine()

    # What the release itself makes of the stopped run.
    finished = shutil.copytree(PROJECT, FOLDER / "finished", symlinks=True)
    subprocess.run([*MATERIALIZE, "--select", "stopped/lora_adapter"], cwd=finished, check=True)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(PROJECT, "project")
        for name in ("adapter_model.safetensors", "losses.json"):
            packed.add(finished / "outputs/stopped/lora_adapter" / name, f"finished/{name}")


if __name__ == "__main__":
    main()
