"""Turns the `slurm` settings into sbatch's options, and refuses those that could not take effect."""

import re
from dataclasses import replace
from typing import NoReturn

from lm_assets.errors import UserError
from lm_assets.recipe.settings import FILE, Resources, Slurm

_KEYS = {
    "partition": "partition",
    "account": "account",
    "time": "time",
    "cpus-per-task": "cpus",
    "mem": "memory",
}
_TAKEN = re.compile(
    r"array|chdir|clusters|error|gpus.*|help|job-name|nodes|(no-)?requeue|ntasks.*|open-mode|output|parsable"
    r"|quiet|signal|test-only|usage|version|wait|wrap"
)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SECONDS_TO_REQUEUE = 30
# Slurm may send its warning this much sooner than it is asked to.
_EARLY_SECONDS = 60


def check(cluster: Slurm) -> None:
    for at, resources in (("slurm", cluster), ("slurm.data", cluster.data or Resources())):
        for name, value in _named(resources).items():
            if not str(value).isprintable():
                _refuse(f"{at}.{_KEYS.get(name, f'options.{name}')}", "write it on one line")
        for name in _extra_options(resources):
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                _refuse(f"{at}.options", f"{name!r} is no long option of sbatch; write one as `qos: high`")
            if name in _KEYS:
                _refuse(f"{at}.options.{name}", f"write it as `{at}.{_KEYS[name]}`")
            if _TAKEN.fullmatch(name):
                _refuse(f"{at}.options.{name}", "lm_assets decides this for each job; remove it")
        if resources.time and not _TIME.fullmatch(resources.time):
            _refuse(f"{at}.time", f"write minutes, HH:MM:SS or DAYS-HH:MM:SS, not {resources.time!r}")
    if cluster.time and 0 < _seconds(cluster.time) <= (lead := warning_seconds(cluster) + _EARLY_SECONDS):
        _refuse(
            "slurm.time",
            f"leaves no time to work, since a job may be told to save {lead} s before its limit; "
            "raise it, or lower `slurm.save_seconds`",
        )
    if cluster.device == "cpu" and (cluster.gpu_type or cluster.gpus_per_node):
        _refuse("slurm.device", "with `cpu` there are no GPUs; remove `gpu_type` and `gpus_per_node`")
    if any(line.lstrip().startswith("#SBATCH") for line in cluster.setup):
        _refuse("slurm.setup", "sbatch would not read an #SBATCH line there; move it to `slurm.options`")


def warning_seconds(cluster: Slurm) -> int:
    return cluster.save_seconds + _SECONDS_TO_REQUEUE


def job_options(cluster: Slurm, processes: int) -> list[str]:
    most = cluster.gpus_per_node or processes
    fewest = next(
        count for count in range(1, processes + 1) if processes % count == 0 and count * most >= processes
    )
    nodes = min(cluster.nodes or fewest, processes)
    if processes % nodes or nodes < fewest:
        shape = f"{nodes} nodes" + (f" of {most} GPUs" if cluster.gpus_per_node else "")
        _refuse(
            "slurm.nodes",
            f"{processes} processes do not spread evenly over {shape}; change it or `train.processes`",
        )
    each = processes // nodes
    gpus = [f"--gres={':'.join(filter(None, ['gpu', cluster.gpu_type]))}:{each}"] * (cluster.device == "gpu")
    return [*gpus, *_flags(cluster), f"--nodes={nodes}", f"--ntasks={processes}", f"--ntasks-per-node={each}"]


def array_options(cluster: Slurm, files: int) -> list[str]:
    assert cluster.data
    resources = replace(cluster.data, account=cluster.data.account or cluster.account)
    return [*_flags(resources), "--ntasks=1", f"--array=0-{files - 1}%{cluster.data.at_once}"]


def _extra_options(resources: Resources) -> dict[str, str | int | bool]:
    return {name.removeprefix("--").replace("_", "-"): value for name, value in resources.options.items()}


def _named(resources: Resources) -> dict[str, str | int | bool]:
    return {
        name: value for name, key in _KEYS.items() if (value := getattr(resources, key))
    } | _extra_options(resources)


def _flags(resources: Resources) -> list[str]:
    given = {name: value for name, value in _named(resources).items() if value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _seconds(limit: str) -> int:
    days, _, clock = limit.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _refuse(key: str, problem: str) -> NoReturn:
    raise UserError(f"{FILE}: {key}: {problem}.")
