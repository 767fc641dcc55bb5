"""A project's `lm_assets.yaml`: where results lie and where jobs run. No fingerprint holds any of it."""

from dataclasses import dataclass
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
class Settings(Section):
    """Project settings."""

    store: str | None = None
    """A folder in object storage, as `s3://BUCKET/FOLDER`. `.lm_assets/` is then its cache."""
    lease_seconds: int = limits(60, ge=1)
    """With `store`: how long a build may be silent before another machine takes it over."""
    shard_cache_gb: float = limits(10.0, ge=0)
    """With `store`: the disk that a machine may fill with examples that it fetched from the shards there."""
    ray: Ray | None = None
    version: Literal[1] = 1
    """The version of this file's format."""
