"""Starts a run from this process, in the history that `dagster asset materialize` and the UI use."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from dagster._cli.utils import get_possibly_temporary_instance_for_cli
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run
from dagster._utils.interrupts import capture_interrupts

from lm_assets.defs.assets import recipe_assets
from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.checks import recipe_checks
from lm_assets.defs.console import console


@contextmanager
def project_history() -> Iterator[dg.DagsterInstance]:
    """The working directory's. As in Dagster's commands, its `.env` holds meanwhile."""
    with get_possibly_temporary_instance_for_cli("`lm-assets build`") as instance:
        yield instance


def launch(instance: dg.DagsterInstance, project: Path, assets: dict[str, str], tags: dict[str, str]) -> bool:
    """Builds one asset of each recipe, and runs its checks. No other recipe is loaded."""
    warnings.filterwarnings("ignore", category=dg.BetaWarning)
    catalogues = [Catalogue.load(project, recipe) for recipe in assets]
    keys = [catalogue.key(assets[catalogue.name]) for catalogue in catalogues]
    job = dg.Definitions(
        assets=[asset for catalogue in catalogues for asset in recipe_assets(catalogue)],
        asset_checks=[check for catalogue in catalogues for check in recipe_checks(catalogue)],
        executor=dg.in_process_executor,
        loggers={"console": console},
    ).resolve_implicit_global_asset_job_def()
    selected = job.get_subset(asset_selection=set(keys))
    with capture_interrupts():
        run = instance.create_run_for_job(
            selected, run_config={"loggers": {"console": {}}}, tags=tags, asset_selection=frozenset(keys)
        )
        return execute_run(InMemoryJob(job), run, instance).success
