"""Says what a build would do, and why."""

import json
from typing import Any

from lm_assets.data.order import Budget
from lm_assets.stages.graph import Graph
from lm_assets.stages.node import Node, with_upstream

_INPUTS = {
    "file": "the file's content changed",
    "format": "the format's code changed",
    "model": "the model changed",
    "tokenizer": "the tokenizer changed",
    "template": "the chat template changed",
    "svd_file": "the SVD file changed",
}
_NAMED = 3


def plan(graph: Graph) -> list[dict[str, Any]]:
    nodes = with_upstream([graph.node(graph.recipe.result_asset)])
    builds = {recipe: graph.store.last_builds(recipe) for recipe in {node.recipe for node in nodes}}
    entries = []
    for node in nodes:
        last = builds[node.recipe].get(node.asset, {}).get(node.partition)
        if graph.store.find(node.asset, node.fingerprint):
            same = last and last["fingerprint"] == node.fingerprint
            action, reason = "reuse", "unchanged" if same else "the same result is already in the store"
        else:
            action, reason = "build", "; ".join(_changes(node, last) + _length(graph.owner(node), node))
        asset = node.asset if node.recipe == graph.name else f"{node.recipe}/{node.asset}"
        entries.append(
            {"asset": asset, "partition": node.partition or None, "action": action, "reason": reason}
        )
    return entries


def _changes(node: Node, last: dict[str, Any] | None) -> list[str]:
    if not last:
        return ["a new file" if node.partition else "never built"]
    if last["fingerprint"] == node.fingerprint:
        return ["its stored result is missing or damaged"]
    changes = ["lm_assets builds it differently now"] if last["version"] != node.version else []
    for key in _differing(last["settings"], node.settings):
        old, new = (
            json.dumps(side[key])[:60] if key in side else "its default"
            for side in (last["settings"], node.settings)
        )
        changes.append(f"{key} changed from {old} to {new}")
    files = [
        f"{name} was {_fate(name, last['files'], node.files)}"
        for name in _differing(last["files"], node.files)
    ]
    if files:
        return (
            changes
            + files[:_NAMED]
            + ([f"so were {len(files) - _NAMED:,} more files"] if files[_NAMED:] else [])
        )
    inputs = _differing(last["inputs"], node.inputs)
    if "raw_corpus" in inputs:
        return [*changes, "the file's records changed"]
    return changes + [_INPUTS.get(key, f"{key} changed") for key in inputs]


def _fate(name: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    return "added" if name not in old else "edited" if name in new else "removed"


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def _length(graph: Graph, node: Node) -> list[str]:
    train = graph.recipe.train
    if node.asset != graph.recipe.result_asset:
        return []
    index = graph.store.find("training_set", graph.node("training_set").fingerprint)
    if not index and train.epochs:
        return []
    sizes = index.metrics if index else {"train_examples": 1, "tokens": graph.max_length}
    budget = Budget(train, sizes["train_examples"], sizes["tokens"], graph.max_length)
    proviso = " if examples are full blocks" if train.tokens and not index else ""
    return [f"{budget.steps:,} steps with {budget.warmup:,} of warmup{proviso}"]
