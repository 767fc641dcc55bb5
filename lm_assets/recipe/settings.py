"""A project's `lm_assets.yaml`: where results lie and where jobs run."""

from dataclasses import dataclass, field
from typing import Literal

from lm_assets.recipe.schema import Section, limits

FILE = "lm_assets.yaml"


@dataclass(frozen=True)
class Ray(Section):
    """The Ray cluster that reads, tokenizes, trains and evaluates."""

    address: str
    """The head node, as `HOST:PORT`, or `auto`."""
    device: Literal["gpu", "cpu"] = "gpu"
    """With `gpu`, each process of an op that is tagged for the GPU asks Ray for one."""
    cpus: int = limits(1, ge=1)
    """The cores that each of a job's processes asks for."""


@dataclass(frozen=True)
class Resources(Section):
    """What a batch job asks Slurm for. The cluster's defaults hold for what is left out."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    """The time limit, as sbatch takes it: minutes, `HH:MM:SS` or `DAYS-HH:MM:SS`."""
    cpus: int | None = limits(None, ge=1)
    """For each process."""
    memory: str | None = None
    """For each node, as in `64G`."""
    options: dict[str, str | int | bool] = field(default_factory=dict)
    """Further long options of sbatch, by name. `true` gives one that takes no value."""


@dataclass(frozen=True)
class SlurmData(Resources):
    """The job arrays that read and tokenize files."""

    at_once: int = limits(32, ge=1)
    """The most files of an array that are built at the same time."""


@dataclass(frozen=True)
class Slurm(Resources):
    """The Slurm cluster that trains and evaluates. Its nodes see the project folder."""

    device: Literal["gpu", "cpu"] = "gpu"
    """With `gpu`, each process asks for one."""
    gpu_type: str | None = None
    gpus_per_node: int | None = limits(None, ge=1)
    """A job with more processes than this takes several nodes."""
    nodes: int | None = limits(None, ge=1)
    """The nodes that a job's processes are spread over, if it has that many. By default, the fewest."""
    setup: tuple[str, ...] = ()
    """Lines of bash that each job runs first."""
    save_seconds: int = limits(180, ge=1, le=60_000)
    """How long a job may take to save. It starts that long before its time limit, or a little sooner."""
    data: SlurmData | None = None
    """Without this, data is built beside Dagster."""


@dataclass(frozen=True)
class Settings(Section):
    """Project settings."""

    store: str | None = None
    """A folder in object storage, as `s3://BUCKET/FOLDER`. `.lm_assets/` is then its cache."""
    lease_seconds: int = limits(60, ge=1)
    """With `store`: how long a build may be silent before another machine takes it over."""
    shard_cache_gb: float = limits(10.0, ge=0)
    """With `store`: the disk that a machine may fill with examples that it fetched from the shards there."""
    accelerate: str | None = None
    """A file that `accelerate config` wrote. It sets the processes, precision and sharding of every recipe
    that does not. The precision is the only one of these settings that a fingerprint holds."""
    ray: Ray | None = None
    slurm: Slurm | None = None
    version: Literal[1] = 1
    """The version of this file's format."""
