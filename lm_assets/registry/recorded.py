"""Finishes a stopped run, or exports a stored model, from its record. They need no recipe and no data."""

from collections.abc import Container
from typing import Any

from lm_assets.assets.export.export import Export
from lm_assets.assets.kinds import KINDS, kind_of, trained_assets
from lm_assets.assets.model.run import build_model
from lm_assets.engine.node import Node
from lm_assets.engine.pinned import recorded_graph, stored_node
from lm_assets.engine.resolve.recorded import RecordedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe import overrides
from lm_assets.recipe.fingerprinting import HARMLESS
from lm_assets.recipe.loader import merged
from lm_assets.registry.evaluations import Evaluations
from lm_assets.registry.references import is_prefix, recipe_models
from lm_assets.store.activity import begun
from lm_assets.store.result import Result
from lm_assets.store.runs import required_record, run_record, unfinished_runs
from lm_assets.store.store import Store

EXPORTS = [kind for kind in KINDS if isinstance(kind, Export)]
EXPORT_SECTIONS = ("merged", "gguf", "hub", "evaluation")
_RUN_KEYS = [key for key in HARMLESS if key.startswith(("train.", "tracking."))]
_FOLDER_DIGITS = 12


def resuming_node(store: Store, start: str, settings: list[str]) -> Node:
    """The model of the run whose fingerprint begins with `start`."""
    record = _record(store, fingerprint := _find_run(store, start), settings, _RUN_KEYS)
    name, identity = record["recipe"], record["identity"]
    # It takes the place of its recipe's output, unless that is of a later run.
    current = recipe_models(store).get(name)
    if current and current[1] != fingerprint and _is_later(store, current, fingerprint):
        name = fingerprint[:_FOLDER_DIGITS]
    graph, nodes = recorded_graph(store, name, record, EXPORTS)
    kind = kind_of(identity["asset"])
    node = Node(kind, graph, identity["settings"], dict(nodes), lambda work: build_model(node, work))
    node.identity, nodes[kind.name] = identity, node
    return node


def export_node(store: Store, ref: str, model: Result, asset: str, settings: list[str]) -> Node:
    """Its link is under `ref` if that is a recipe's name, and else under the model's fingerprint."""
    record = _record(store, model.fingerprint, settings, EXPORT_SECTIONS)
    name = ref if ref in recipe_models(store) else model.fingerprint[:_FOLDER_DIGITS]
    recipe = RecordedRecipe(store, name, record).recipe
    scores = Evaluations(store).of(ref, model, [entry.label for entry in recipe.evaluation])
    if not scores and recipe.has_thresholds:
        raise UserError(
            f"`{ref}` has thresholds, and no stored evaluation to check them against. Build `evaluation` "
            "with its recipe, or export it unchecked with `--set evaluation=[]`."
        )
    if asset == "hub_upload" and not recipe.hub:
        raise UserError(f"`{ref}` names no repository to upload to; add `--set hub.repo=OWNER/NAME`.")
    if not scores:
        record["lineage"][0]["evaluation"] = []
    graph, nodes = recorded_graph(store, name, record, EXPORTS)
    nodes[recipe.result_asset] = stored_node(graph, recipe.result_asset, model.fingerprint, nodes.values())
    if scores:
        nodes["evaluation"] = stored_node(graph, "evaluation", scores.result.fingerprint)
    return graph.node(asset)


def _record(store: Store, fingerprint: str, settings: list[str], allowed: Container[str]) -> dict[str, Any]:
    """A run's record with `--set` applied. Each key, or its section, must be `allowed`."""
    record = required_record(store, fingerprint)
    values = overrides.parse(settings)
    for key in values:
        if key not in allowed and key.partition(".")[0] not in allowed:
            raise UserError(f"--set: {key}: cannot be changed for a stored run; change it in a recipe.")
    record["lineage"][0] = merged(record["lineage"][0], overrides.as_sections(values))
    return record


def _find_run(store: Store, start: str) -> str:
    stopped = {run.fingerprint for run in unfinished_runs(store, trained_assets())}
    stopped |= {fingerprint for fingerprint in begun(store) if run_record(store, fingerprint)}
    finished = {fingerprint for asset in trained_assets() for _, fingerprint in store.everywhere(asset)}
    matches = [run for run in stopped | finished if is_prefix(start, run)]
    if len(matches) != 1:
        listed = ", ".join(sorted(run[:12] for run in stopped - finished)) or "none"
        raise UserError(
            f"`{start}` is not the first 6 or more digits of one run. The stopped runs are: {listed}."
        )
    return matches[0]


def _is_later(store: Store, model: tuple[str, str], run: str) -> bool:
    """Whether a model was built after a run's last checkpoint. In doubt, it was."""
    built, saved = store.result_path(*model), store.run_folder(run) / "checkpoints"
    return not (built.exists() and saved.exists()) or built.stat().st_mtime > saved.stat().st_mtime
