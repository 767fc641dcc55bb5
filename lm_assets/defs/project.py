"""All of a project folder's definitions."""

import sys
import warnings
from pathlib import Path
from typing import Any

import dagster as dg

from lm_assets.defs.assets import broken_recipe_assets, recipe_assets
from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.checks import recipe_checks
from lm_assets.defs.console import console
from lm_assets.defs.sensor import files_sensor
from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.recipe.loader import recipe_names, valid_name


def project_definitions(project: Path) -> dg.Definitions:
    # Workers are processes of their own already, and must end with the process that the user can stop.
    ours = dg.Definitions(executor=dg.in_process_executor, loggers={"console": console})
    return dg.Definitions.merge(recipe_definitions(project), ours)


def recipe_definitions(project: Path) -> dg.Definitions:
    warnings.filterwarnings("ignore", category=dg.BetaWarning, module="lm_assets|dagster.*antlr")
    parts: dict[str, list[Any]] = {"assets": [], "asset_checks": [], "sensors": []}
    taken: dict[str, str] = {}
    for name, sweep in recipe_names(project).items():
        if (twin := taken.setdefault(identifier(name), name)) != name:
            print(
                f"recipes/{name}.yaml: Dagster cannot tell its name from `{twin}`; rename it.",
                file=sys.stderr,
            )
            continue
        try:
            catalogue = Catalogue.load(project, name, sweep)
        except UserError as error:
            if valid_name(name):
                parts["assets"] += broken_recipe_assets(name, str(error))
            else:
                print(printable(str(error)), file=sys.stderr)
            continue
        parts["assets"] += recipe_assets(catalogue)
        parts["asset_checks"] += recipe_checks(catalogue)
        parts["sensors"].append(files_sensor(catalogue))
    return dg.Definitions(**parts)  # type: ignore[arg-type]
