"""Kills builds at seeded moments, and checks that each ends as an unbroken one does."""

import argparse
import math
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from lm_assets_tests.faults.commands import Commands
from lm_assets_tests.faults.trial import Trial
from lm_assets_tests.faults.workloads import workloads
from lm_assets_tests.training.sampled import stopping_often

_KILLS_IN_A_BUILD = 7


def _kill_often(name, trial, kills, options):
    chance, cold = random.Random(f"{options.seed} {name}"), options.cold
    while cold or trial.kills.total() < kills or trial.timeline.places.keys() - trial.kills.keys():
        hit = trial.build(trial.draw(chance, cold or _KILLS_IN_A_BUILD), bool(cold))
        print(f"{name}: bit-identical after {'cold ' * bool(cold)}kills in {', '.join(hit)}.", flush=True)
        cold = 0 if hit else cold


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=210, help="and more, until each moment has had one")
    parser.add_argument(
        "--cold", type=int, default=3, help="kills of a command that is no fork, per workload"
    )
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a Hub id or folder; default: a tiny random Llama")
    options = parser.parse_args()
    scratch, totals = Path(tempfile.mkdtemp(prefix="faults-")).resolve(), Counter()
    with workloads(scratch) as known, Commands(scratch) as commands:
        if not known.keys() >= set(names := options.only or known):
            parser.error(f"the workloads are {', '.join(known)}")
        model = options.model or stopping_often(scratch / "model")
        for name in names:
            trial = Trial(commands, known[name], model)
            _kill_often(name, trial, math.ceil(options.kills / len(names)), options)
            totals.update(counts := {"kills": trial.kills.total(), **trial.counts})
            print(f"{name}: {_listed(counts)}. By moment: {_listed(trial.kills)}.", flush=True)
    shutil.rmtree(scratch)  # After a failure, it is left to be looked into.
    print(f"Every finished rerun is bit-identical: {_listed(totals)}.")


if __name__ == "__main__":
    main()
