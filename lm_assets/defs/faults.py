"""A recipe that does not load. Its error is shown as an asset with a failed check."""

import json
import re
import zlib
from pathlib import Path

import dagster as dg

from lm_assets.assets.kinds import KINDS, open_graph
from lm_assets.defs.catalogue import Catalogue, Entry, asset_key, identifier
from lm_assets.defs.console import plain_failures
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.recipe.loader import recipe_names, valid_name
from lm_assets.store.store import Store
from lm_assets.text_tables import literal

FAULT = "recipe_fault"
_CHECK = "recipe_loads"
_MENDED = "It is mended. Reload the definitions to see its assets."


class _NameTaken(UserError):
    pass


def open_recipe(project: Path, name: str, names: list[str]) -> Graph:
    """Opens a recipe whose name Dagster can tell from the project's other `names`."""
    first = next((other for other in names if identifier(other) == identifier(name)), name)
    if first != name and name in names:
        raise _NameTaken(f"recipes/{name}.yaml: Dagster cannot tell its name from `{first}`; rename it.")
    return open_graph(Store(project), name)


def broken_catalogue(project: Path, name: str, sweep: str | None, error: UserError) -> Catalogue:
    """Placeholder assets for a broken recipe. They fail with its error, or build once it is mended."""
    usable = valid_name(name) and not isinstance(error, _NameTaken)
    assets = {kind.name: Entry([FAULT], True) for kind in KINDS if usable and not kind.partitioned}
    return Catalogue(project, name, assets, sweep, fault=printable(str(error)))


def fault_asset(catalogue: Catalogue) -> dg.AssetsDefinition:
    key = _key(catalogue)

    @dg.asset(
        key=key,
        description=literal(catalogue.fault or ""),
        group_name=catalogue.group if catalogue.assets else key.path[0],
        check_specs=[dg.AssetCheckSpec(_CHECK, asset=key, description="The recipe has no fault.")],
    )
    def fault() -> dg.MaterializeResult:
        with plain_failures():
            if error := _present_fault(catalogue):
                raise UserError(error)
        return dg.MaterializeResult(check_results=[dg.AssetCheckResult(passed=True, description=_MENDED)])

    return fault


def faults_sensor(broken: list[Catalogue]) -> dg.SensorDefinition:
    @dg.sensor(
        description="Fails the check of each recipe that did not load, until it is mended.",
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def recipe_faults(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        reported = json.loads(context.cursor or "{}")
        faults = {catalogue.name: _present_fault(catalogue) for catalogue in broken}
        events = [
            dg.AssetCheckEvaluation(_key(catalogue), _CHECK, passed=not fault, description=fault or _MENDED)
            for catalogue in broken
            if (fault := faults[catalogue.name]) != reported.get(catalogue.name, "")
        ]
        reason = "\n".join(dict.fromkeys(filter(None, faults.values()))) or _MENDED
        return dg.SensorResult(skip_reason=reason, cursor=json.dumps(faults), asset_events=events)

    return recipe_faults


def _present_fault(catalogue: Catalogue) -> str | None:
    names = list(recipe_names(catalogue.project))
    try:
        if catalogue.name in names:
            open_recipe(catalogue.project, catalogue.name, names)
    except UserError as error:
        return printable(str(error))
    return None


def _key(catalogue: Catalogue) -> dg.AssetKey:
    if catalogue.assets:
        return catalogue.key(FAULT)
    name = catalogue.name.encode(errors="backslashreplace")
    return asset_key(f"{re.sub(rb'[^A-Za-z0-9]', b'_', name).decode()}_{zlib.crc32(name):08x}", FAULT)
