"""Starts a run from this process, in the history that `dagster asset materialize` and the UI use."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import dagster as dg

from lm_assets.defs import internals
from lm_assets.defs.assets import recipe_assets
from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.checks import recipe_checks
from lm_assets.defs.console import console
from lm_assets.defs.skipping import COMPARES


def project_history() -> AbstractContextManager[dg.DagsterInstance]:
    """The working directory's Dagster instance. The folder's `.env` applies while it is open."""
    return internals.cli_instance("`lm-assets build`")


def launch(instance: dg.DagsterInstance, project: Path, assets: dict[str, str], tags: dict[str, str]) -> bool:
    """Builds one asset of each recipe, and runs its checks. No other recipe is loaded."""
    warnings.filterwarnings("ignore", category=dg.BetaWarning)
    catalogues = [Catalogue.load(project, recipe) for recipe in assets]
    defined = [asset for catalogue in catalogues for asset in recipe_assets(catalogue)]
    # Inputs from other recipes are declared, or Dagster would match the `default` recipe's bare keys to
    # this recipe's assets of the same name.
    inputs = {key for asset in defined for key in asset.dependency_keys}
    external = inputs - {key for asset in defined for key in asset.keys}
    job = dg.Definitions(
        assets=[*defined, *map(dg.AssetSpec, external)],
        asset_checks=[check for catalogue in catalogues for check in recipe_checks(catalogue)],
        executor=dg.in_process_executor,
        loggers={"console": console},
    ).resolve_implicit_global_asset_job_def()
    keys = {catalogue.key(assets[catalogue.name]) for catalogue in catalogues}
    if len(assets) > 1 and "evaluation" in assets.values():
        tags = tags | {COMPARES: f"{len(assets)} variants"}
    return internals.execute(instance, job, keys, run_config={"loggers": {"console": {}}}, tags=tags)
