"""Times a first build, a plan, an idle sensor tick and a one-file rebuild over many source files."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg

from lm_assets.defs.project import project_definitions
from lm_assets.defs.sensor import QUIET_SECONDS

BIN = Path(sys.executable).parent
BUILD = ("dagster", "asset", "materialize", "--select", "training_set")


@contextmanager
def timed(label: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"| {label} | {time.perf_counter() - started:.1f} |", flush=True)


def run(program: str, *arguments: str) -> str:
    return subprocess.run([BIN / program, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def write_file(number: int, edition: str) -> None:
    rows = [{"prompt": f"Name row {row} of file {number}.", "completion": edition} for row in range(20)]
    Path(f"files/{number:05d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    count = parser.parse_args().files
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run("lm-assets", "init")
        recipe = {"model": {"name": "HuggingFaceTB/SmolLM2-135M"}, "data": {"sources": ["files"]}}
        Path("recipes/default.yaml").write_text(json.dumps(recipe))
        Path("files").mkdir()
        for number in range(count):
            write_file(number, "First")
        with timed("First build"):
            run(*BUILD)
        time.sleep(QUIET_SECONDS)
        with timed("Build with nothing changed"):
            run(*BUILD)

        definitions = project_definitions(Path(scratch))
        with dg.DagsterInstance.from_config(scratch) as instance, timed("Idle sensor tick"):
            context = dg.build_sensor_context(instance=instance, definitions=definitions)
            tick = definitions.resolve_sensor_def("default_follow_files").evaluate_tick(context)
        assert tick.skip_message == "Up to date.", tick

        write_file(count // 2, "Second")
        with timed("`lm-assets plan` after one edit"):
            plan = json.loads(run("lm-assets", "plan", "--json"))
        assert len({entry["partition"] for entry in plan if entry["action"] == "build"} - {None}) == 1
        with timed("Build after one edit"):
            run(*BUILD)
        for asset in ("raw_corpus", "packed_shards"):
            assert len(list(Path(".lm_assets/results", asset).iterdir())) == count + 1


if __name__ == "__main__":
    main()
