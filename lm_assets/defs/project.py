"""All of a project folder's definitions."""

import json
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import TypeAdapter

from lm_assets.defs.assets import recipe_assets
from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.checks import recipe_checks
from lm_assets.defs.console import console
from lm_assets.defs.faults import broken_catalogue, fault_asset, faults_sensor, open_recipe
from lm_assets.defs.internals import shared_with_runs
from lm_assets.defs.sensor import files_sensor
from lm_assets.defs.staleness import outdated_versions
from lm_assets.errors import UserError
from lm_assets.recipe.loader import recipe_names


def project_definitions(project: Path) -> dg.Definitions:
    # Workers are separate processes already, and must end with the process that the user can stop.
    execution = dg.Definitions(executor=dg.in_process_executor, loggers={"console": console})
    return dg.Definitions.merge(recipe_definitions(project), execution)


def recipe_definitions(project: Path) -> dg.Definitions:
    warnings.filterwarnings("ignore", category=dg.BetaWarning, module="lm_assets|dagster.*antlr")
    parts: dict[str, list[Any]] = {"assets": [], "asset_checks": [], "sensors": []}
    catalogues = _as_served(project)
    for catalogue in catalogues:
        parts["assets"] += recipe_assets(catalogue)
        parts["asset_checks"] += recipe_checks(catalogue)
        if not catalogue.fault:
            parts["sensors"].append(files_sensor(catalogue))
    if broken := [catalogue for catalogue in catalogues if catalogue.fault]:
        parts["assets"] += map(fault_asset, broken)
        parts["sensors"].append(faults_sensor(broken))
    return dg.Definitions(**parts)  # type: ignore[arg-type]


def _as_served(project: Path) -> list[Catalogue]:
    """A server plans a run by what it loaded. The run must have the same steps, whatever was edited since."""
    adapter = TypeAdapter(list[Catalogue])

    def load() -> str:
        return json.dumps(list(map(asdict, _read(project, for_server=True))), default=str)

    served = shared_with_runs(f"lm_assets:{project}", load)
    return adapter.validate_python(json.loads(served)) if served else _read(project)


def _read(project: Path, for_server: bool = False) -> list[Catalogue]:
    names, graphs, broken = recipe_names(project), [], []
    for name, sweep in names.items():
        try:
            graphs.append(open_recipe(project, name, list(names)))
        except UserError as error:
            broken.append(broken_catalogue(project, name, sweep, error))
            if not broken[-1].assets:  # No command can name it, to be told of its fault.
                print(broken[-1].fault, file=sys.stderr)
    outdated = outdated_versions(project, [graph.name for graph in graphs]) if for_server else {}
    return [Catalogue.of(graph, names[graph.name], outdated.get(graph.name)) for graph in graphs] + broken
