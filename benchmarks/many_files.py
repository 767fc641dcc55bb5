"""Times a first build, a plan, an idle sensor tick and a one-file rebuild over many source files."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import dagster as dg
from scratch import project

from lm_assets.defs.project import project_definitions
from lm_assets.defs.sensor import QUIET_SECONDS


@contextmanager
def timed(label: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"| {label} | {time.perf_counter() - started:.1f} |", flush=True)


def write_file(number: int, edition: str) -> None:
    rows = [{"prompt": f"Name row {row} of file {number}.", "completion": edition} for row in range(20)]
    Path(f"files/{number:05d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    count = parser.parse_args().files
    with project({"sources": ["files"]}) as made, chdir(made.root):
        Path("files").mkdir()
        for number in range(count):
            write_file(number, "First")
        with timed("First build"):
            made.build("training_set")
        time.sleep(QUIET_SECONDS)
        with timed("Build with nothing changed"):
            made.build("training_set")

        definitions = project_definitions(made.root)
        with dg.DagsterInstance.from_config(str(made.root)) as instance, timed("Idle sensor tick"):
            context = dg.build_sensor_context(instance=instance, definitions=definitions)
            tick = definitions.resolve_sensor_def("default_follow_files").evaluate_tick(context)
        assert tick.skip_message == "Up to date.", tick

        write_file(count // 2, "Second")
        with timed("`lm-assets plan` after one edit"):
            plan = json.loads(made.run("lm-assets", "plan", "--json"))
        assert len({entry["partition"] for entry in plan if entry["action"] == "build"} - {None}) == 1
        with timed("Build after one edit"):
            made.build("training_set")
        for asset in ("raw_corpus", "packed_shards"):
            assert len(list(Path(".lm_assets/results", asset).iterdir())) == count + 1


if __name__ == "__main__":
    main()
