"""What is built, stale, running or stopped. Nothing is built, and no model is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lm_assets.assets.kinds import open_graph, trained_assets
from lm_assets.assets.sweep.pausing import pauses
from lm_assets.backends.slurm.standing import JobState, job_states
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.recipe.loader import is_built_in, load_recipe, recipe_names
from lm_assets.registry.references import FINGERPRINT
from lm_assets.registry.variants import set_variants
from lm_assets.reports.plan import plan
from lm_assets.store.activity import Activity, activity, begun
from lm_assets.store.outputs import current_outputs, output_path
from lm_assets.store.runs import unfinished_runs
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Status:
    recipe: str | None
    asset: str | None
    state: str
    """`built`, `stale`, `queued`, `running`, `finished`, `stopped`, `paused`, `unbuilt` or `unknown`."""
    reason: str = ""
    fingerprint: str | None = None
    """That of a run that is running or stopped, or else that of the current output."""
    path: str | None = None
    step: int | None = None
    steps: int | None = None


def status(store: Store) -> list[Status]:
    outputs, names = current_outputs(store), recipe_names(store.project)
    runs, jobs = _runs(store), job_states(store)
    used = {recipe for recipe, _ in outputs} | {run.recipe for run in runs.values()}
    # These are not expected to be built: the recipe that holds a sweep, and the built-in one.
    idle = {*names.values(), *(["default"] if is_built_in(store.project, "default") else [])}
    known = [name for name in [*names, *set_variants(store)] if name in used or name not in idle]
    entries = []
    for name in sorted({*known, *(recipe for recipe, _ in outputs)}):
        links = {asset: fingerprint for (recipe, asset), fingerprint in outputs.items() if recipe == name}
        started = {run.asset for run in runs.values() if run.recipe == name}
        try:
            if name not in known:
                raise UserError("its recipe is gone")
            if name in used:
                entries += list(_of_recipe(open_graph(store, name), links, started))
            else:  # Resolving it would ask the Hub about its model.
                entries.append(Status(name, load_recipe(store.project, name).result_asset, "unbuilt"))
        except UserError as error:
            unknown = Status(name, None, "unknown", str(error))
            assets = [asset for asset in trained_assets() if asset in links]
            models = [_at_output(store, replace(unknown, asset=asset), links[asset]) for asset in assets]
            # A stored model's exports are linked under its fingerprint, which never was a recipe.
            entries += models or ([] if name not in known and FINGERPRINT.fullmatch(name) else [unknown])
    shown = {entry.fingerprint for entry in entries}
    for fingerprint, run in runs.items():  # Source files, and what a recipe no longer asks for.
        if fingerprint not in shown and (run.running or run.step or fingerprint in jobs):
            entry = _of_run(run.recipe, run.asset, fingerprint, run)
            advice = f"; its recipe or data has changed since, so use `lm-assets resume {fingerprint[:12]}`"
            earlier = advice if run.step and not run.running else ""
            entries.append(replace(entry, reason=entry.reason + earlier))
    entries = [_of_job(entry, jobs.get(entry.fingerprint or "")) for entry in entries]
    return sorted(entries, key=lambda entry: entry.recipe or "")


def _runs(store: Store) -> dict[str, Activity]:
    """Each build that was begun and has no result."""
    owners = {run.fingerprint: run.record or {} for run in unfinished_runs(store, trained_assets())}
    runs = {}
    for fingerprint in [*owners, *begun(store)]:
        if (run := activity(store, fingerprint)) and not (run.asset and store.find(run.asset, fingerprint)):
            runs[fingerprint] = replace(run, recipe=run.recipe or owners.get(fingerprint, {}).get("recipe"))
    return runs


def _of_recipe(graph: Graph, outputs: dict[str, str], started: set[str | None]) -> Iterator[Status]:
    """The trained asset, and each other one that has been built or begun."""
    store, trained = graph.store, graph.recipe.result_asset
    planned = {entry["asset"]: entry for entry in plan(graph, trained)}
    for asset in (name for name in graph.layout if not graph.kinds[name].partitioned):
        if not (asset in planned or asset in outputs or asset in started):
            continue
        node, entry = graph.node(asset), planned.get(asset) or plan(graph, asset)[-1]
        reused = entry["action"] == "reuse"
        if not (reused or node.pending) and (run := activity(store, node.fingerprint)):
            yield _of_run(graph.name, asset, node.fingerprint, run)
        elif asset == trained and not reused and (paused := _at_a_rung(graph)):
            yield paused
        elif asset in outputs:
            current = reused and (node.pending or node.fingerprint == outputs[asset])
            state = ("built", "") if current else ("stale", entry["reason"])
            yield _at_output(store, Status(graph.name, asset, *state), outputs[asset])
        elif asset == trained and not graph.recipe.sweep:
            yield Status(graph.name, asset, "unbuilt")


def _at_a_rung(graph: Graph) -> Status | None:
    """How far a sweep with `halving` has taken this variant."""
    for model in reversed(pauses(graph)):
        if result := model.stored():
            step = result.metrics["steps"]
            reason = f"at step {step:,}, by its sweep; `lm-assets build {graph.name}` finishes it"
            return Status(graph.name, model.asset, "paused", reason, model.fingerprint, None, step)
        if run := activity(graph.store, model.fingerprint):
            return _of_run(graph.name, model.asset, model.fingerprint, run)
    return None


def _of_run(recipe: str | None, asset: str | None, fingerprint: str, run: Activity) -> Status:
    if run.running and not run.machine:
        reason = run.line if run.training or not run.step else run.progress
    else:
        reason = run.progress + (f": {run.line}" if run.ending == "failed" else "")
    state = "running" if run.running else "stopped"
    return Status(recipe, asset, state, reason, fingerprint, None, run.step, run.steps)


def _of_job(entry: Status, job: JobState | None) -> Status:
    """A batch job goes on without its command, so the command's record may be out of date."""
    if not job or entry.path or (entry.state == "running" and job.state in ("finished", "stopped")):
        return entry
    saved = f"carries on from step {entry.step:,}" if entry.step and job.state != "finished" else ""
    detail = job.progress if job.state == "running" else saved
    return replace(entry, state=job.state, reason="; ".join(filter(None, [job.reason, detail])))


def _at_output(store: Store, entry: Status, fingerprint: str) -> Status:
    assert entry.recipe and entry.asset
    steps = (store.manifest(entry.asset, fingerprint) or {}).get("metrics", {}).get("steps")
    path = store.shown(output_path(store, entry.recipe, entry.asset))
    return replace(entry, fingerprint=fingerprint, path=path, step=steps, steps=steps)
