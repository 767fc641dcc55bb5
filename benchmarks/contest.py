"""Finds a peer's fastest options, then times it and lm_assets in turn on the same work."""

import argparse
import sys
from collections.abc import Sequence
from functools import cache
from statistics import median

from agreement import PEER_DRIFT, TOLERANCE, distance, judge
from turns import OURS, TurnFailed, Work, label, turn

# A peer's first options on a CPU. Lengths are rounded, since in bf16 oneDNN builds a kernel for each new one.
CPU_PEER: Work = {"allocator": True, "eager": True, "pad_to": 32}


def parse_options(parser: argparse.ArgumentParser, parts: list[str], model: str) -> argparse.Namespace:
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    parser.add_argument("--steps", type=int, help="the timed steps of a run; default: 6, or 2 with --quick")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--model", default=model, help="a Llama, as a Hub id or a folder")
    parser.add_argument("--quick", action="store_true", help="fewer steps, and smaller trials")
    parser.add_argument("--uncompiled", action="store_true", help="do not try the peer with torch.compile")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    options.steps = options.steps or (2 if options.quick else 6)
    options.parts = options.parts or parts
    return options


def spread(values: Sequence[float], form: str) -> str:
    """The median, and in brackets the lowest and the highest."""
    ends = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{ends}"


def with_warm_up(rows: list[Work], batch: int, steps: int) -> Work:
    """`steps` timed steps, after an untimed one on a sample of their rows, from the longest to the shortest.

    That builds the kernels and takes the memory that the timed steps need, as a long run would have.
    """
    if len(timed := rows[: batch * steps]) < batch * steps:
        sys.exit(f"The data has rows for only {len(rows) // batch} steps; lower --steps.")
    longest_first = sorted(timed, key=lambda row: sum(map(len, row.values())), reverse=True)
    return {"rows": longest_first[::steps] + timed, "batch": batch, "untimed": 1}


def micro_batches(*sizes: int) -> list[Work]:
    return [{"micro_batch": size} for size in sizes]


def common_choices(work: Work, options: argparse.Namespace, compiles: bool = True) -> list[list[Work]]:
    """The options that every peer tries on a CPU, after its own."""
    fp32 = [{"precision": "fp32", "eager": False}] if work["precision"] == "bf16" else []
    choices = [[{"eager": False}, *fp32]] + ([] if options.quick else [[{"allocator": False}]])
    return choices + ([[{"compile": True}]] if compiles and not options.uncompiled else [])


def fastest_options(trial: Work, choices: list[list[Work]]) -> Work:
    """Goes through the choices in order, and keeps whichever option of each speeds the peer up the most.

    An option is reported and passed over if it fails, as for want of memory or of a compiler, or if its
    results stray from those of the first trial.
    """
    best, top, runs = Work(), 0.0, list[Work]()
    limit = TOLERANCE["fp32"] if trial["precision"] == "fp32" else PEER_DRIFT
    print("| Trial | Tokens a second |\n|-|-|")
    for choice in choices:
        for options in [best | option for option in choice]:
            try:
                runs.append(run := turn(trial | options))
            except TurnFailed as error:
                print(error, file=sys.stderr)
                print(f"| {label(trial | options)} | Failed |", flush=True)
                continue
            strays = [name for name in trial["checked"] if not distance([run], runs[:1], name) <= limit]
            remark = f", but with other {' and '.join(strays)}" if strays else ""
            print(f"| {label(trial | options)} | {run['speed']:,.0f}{remark} |", flush=True)
            if run["speed"] > top and not strays:
                best, top = options, run["speed"]
    if not top:
        sys.exit("The peer failed in every trial.")
    return best


def contest(title: str, work: Work, trial: Work, choices: list[list[Work]], repeats: int) -> bool:
    """Prints the trials and the timed runs. Returns whether both trainers did the same work.

    `work` and `trial` name the peer and its first options, and `checked` the figures that must agree.
    """
    print(f"\n## {title}\n")
    sides = work | OURS, work | fastest_options(trial, choices)
    ours, theirs = map(list, zip(*([turn(side) for side in sides] for _ in range(repeats)), strict=True))
    print("\n| Trainer | Tokens a second | Peak GB |\n|-|-|-|")
    for side, runs in zip(sides, (ours, theirs), strict=True):
        speed, peak = spread([run["speed"] for run in runs], ",.0f"), max(run["peak_gb"] for run in runs)
        print(f"| {label(side)} | {speed} | {peak:.1f} |")
    ratios = [run["speed"] / other["speed"] for run, other in zip(ours, theirs, strict=True)]
    print(f"\nOur speed over the peer's: {spread(ratios, '.2f')}.", flush=True)

    @cache
    def in_fp32() -> list[Work]:
        if sides[1]["precision"] == "fp32":
            return theirs
        plain = dict.fromkeys(("flat", "flex", "eager", "compile"), False) | {"precision": "fp32"}
        return [turn(sides[1] | plain | {"micro_batch": min(2, sides[1]["micro_batch"])})]

    outcomes = [judge(work, figure, ours, theirs, in_fp32) for figure in work["checked"]]
    for agree, said in outcomes:
        print(said if agree else f"FAILED, so the trainers did not do the same work. {said}", flush=True)
    return all(agree for agree, _ in outcomes)
