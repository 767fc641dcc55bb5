"""Which runs skip an export that cannot be built or is held back, where any other run would fail."""

from contextlib import suppress

import dagster as dg

from lm_assets.assets.export.export import Export
from lm_assets.assets.sweep.sweep import Sweep
from lm_assets.defs import internals
from lm_assets.defs.catalogue import Catalogue, asset_key
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Pending, with_upstream
from lm_assets.errors import UserError
from lm_assets.store.result import Result

COMPARES = "lm_assets/compares"
"""The tag of a run that scores several variants in order to compare them."""
_BACKFILL, _SKIPPED = "dagster/backfill", "lm_assets/skipped/"
_BACKFILLS_LOOKED_AT = 5


def outlasts_thresholds(run: dg.DagsterRun, catalogue: Catalogue) -> bool:
    """Whether the run goes on, and may succeed, after one of the recipe's thresholds has failed.

    That holds for a sweep and for the UI's "Materialize all". A command that asks for a recipe's scores or
    exports fails, since a script may go by its exit status.
    """
    if not run.asset_selection or COMPARES in run.tags:
        return True
    sweep = asset_key(catalogue.sweep or catalogue.name, Sweep.name)
    return sweep in run.asset_selection or (run.remote_job_origin is not None and _materializes_all(run))


def reason_to_skip(run: dg.DagsterRun, catalogue: Catalogue, graph: Graph, asset: str) -> str | None:
    if _materializes_all(run) and (obstacle := graph.kinds[asset].obstacle(graph)):
        return obstacle
    return _held_back(graph.node(asset)) if outlasts_thresholds(run, catalogue) else None


def skip(context: dg.OpExecutionContext, key: dg.AssetKey, reason: str) -> None:
    """Dagster counts whatever a backfill leaves unbuilt as failed, so the backfill is told not to wait."""
    context.log.warning(f"Skipped: {reason}")
    if backfill := context.run.tags.get(_BACKFILL):
        keys = dg.AssetSelection.assets(key).downstream().resolve(context.job_def.asset_layer.asset_graph)
        tags = {_SKIPPED + skipped.to_user_string(): "true" for skipped in keys}
        context.instance.add_run_tags(context.run.run_id, tags)
        internals.drop_from_backfill(context.instance, backfill, keys)


def settle_backfills(instance: dg.DagsterInstance) -> None:
    """Tells recent backfills again what their runs skipped.

    The daemon writes a backfill whole, so now and then it undoes what `skip` wrote at the same moment.
    """
    for backfill in internals.unsettled_backfills(instance, _BACKFILLS_LOOKED_AT):
        runs = instance.get_runs(dg.RunsFilter(tags={_BACKFILL: backfill}))
        names = {tag.removeprefix(_SKIPPED) for run in runs for tag in run.tags if tag.startswith(_SKIPPED)}
        if names:
            internals.drop_from_backfill(instance, backfill, set(map(dg.AssetKey.from_user_string, names)))


def _materializes_all(run: dg.DagsterRun) -> bool:
    """The UI materializes everything in a backfill, or in one run where only one file is chosen."""
    selection = run.asset_selection
    return not selection or _BACKFILL in run.tags or any(key.path[-1] == "training_set" for key in selection)


def _held_back(node: Node) -> str | None:
    """Why the node, or an export that it is built from, is refused on the strength of stored scores."""
    try:
        for export in (need for need in with_upstream([node]) if isinstance(need.kind, Export)):
            with suppress(Pending):
                export.kind.check(export, _stored)
    except UserError as error:
        return str(error)
    return None


def _stored(node: Node) -> Result:
    if not (result := node.stored()):
        raise Pending(node.label)
    return result
