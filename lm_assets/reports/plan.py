"""Says what a build would do, and why."""

import json
import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from lm_assets.assets.kinds import kind_of, trained_assets
from lm_assets.assets.model.run import other_stopped_run
from lm_assets.assets.model.warm_start import WarmStart, budget_of
from lm_assets.data.readers.source_file import partition_name
from lm_assets.engine.deferred import DeferredNode, resolved_if_known
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, Pending, replace_nodes, with_upstream
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.recipe.loader import leaves_to_default
from lm_assets.recipe.schema import Recipe
from lm_assets.reports.estimate import expected_sizes
from lm_assets.store.activity import activity
from lm_assets.store.records import Record, last_builds
from lm_assets.store.runs import known_runs
from lm_assets.store.store import Store

_INPUTS = {
    "agent": "the environment or its tools changed",
    "file": "the file's content changed",
    "images": "an image that it names changed",
    "processor": "the processor or `images.resolution` changed",
    "format": "the format's code changed",
    "raw_corpus": "the file's records changed",
    "teacher_answers": "the teacher's answers changed",
    "teacher": "the teacher changed",
    "reward": "the reward's code changed",
    "model": "the model changed",
    "tokenizer": "the tokenizer changed",
    "tokenizer_code": "the tokenizer's code changed",
    "template": "the chat template changed",
    "svd_file": "the SVD file changed",
    "starting_adapter": "the starting adapter changed",
    "libraries": "a library that it uses was upgraded",
}
_NAMED = 3
_SAME_WEIGHTS = "the template, tokenizer or `output` changed but the tokens did not, so nothing is trained"
_IF_THE_SAME = "the tokens come out the same"


@dataclass(frozen=True)
class Decision:
    node: Node
    action: Literal["build", "reuse"]
    reasons: list[str]
    unchanged: bool = False
    """Whether the recipe's last build of it is, or is expected to be, what a build would give."""
    keeps_weights: bool = False
    """Whether a model is built from stored weights, with no training."""


def decisions(graph: Graph, asset: str | None = None) -> list[Decision]:
    """For one asset, or for all that are not built on request alone, and all that they are built from."""
    kinds = [graph.kinds[name] for name in graph.layout]
    usual = [kind.name for kind in kinds if not (kind.on_request or kind.partitioned)]
    nodes = with_upstream(map(graph.node, [asset] if asset else [graph.recipe.result_asset, *usual]))
    planner = _Planner(graph.store)
    return [planner.decide(resolved_if_known(node)) for node in nodes if not node.hidden]


def plan(graph: Graph, asset: str | None = None) -> list[dict[str, Any]]:
    """The decisions as `plan --json` gives them."""
    return as_entries(graph, decisions(graph, asset))


def as_entries(graph: Graph, decided: list[Decision]) -> list[dict[str, Any]]:
    entries = []
    for decision in decided:
        node, reasons, sent = decision.node, decision.reasons, {}
        if decision.action == "build" and node.requests:
            count = sent["requests"] = node.requests()
            sends = "some requests" if count is None else f"{count:,} request{'s' * (count != 1)}"
            reasons = [*reasons, f"it sends {sends}"]
        name = node.asset if node.recipe == graph.name else f"{node.recipe}/{node.asset}"
        entry = {
            "asset": name,
            "partition": partition_name(node.partition) or None,
            "action": decision.action,
        }
        entries.append(entry | {"reason": "; ".join(reasons)} | sent)
    return entries


class _Planner:
    def __init__(self, store: Store) -> None:
        self._builds = cache(partial(last_builds, store))
        self._only_upgraded = cache(self._is_only_upgraded)

    def _last(self, node: Node) -> Record | None:
        return None if node.hidden else self._builds(node.recipe).get(node.asset, {}).get(node.partition)

    def decide(self, node: Node) -> Decision:
        last = self._last(node)
        if stored := node.stored():
            same = bool(last and last["fingerprint"] == node.fingerprint)
            reasons = ["unchanged" if same else "the same result is already in the store"]
            reasons += [f"{name} was edited, which calls for no build" for name in stored.altered]
            return Decision(node, "reuse", reasons, unchanged=same)
        upgraded = node.pending and self._only_upgraded(node)
        if (
            last
            and upgraded
            and last["version"] == node.kind.version
            and node.store.find(node.asset, last["fingerprint"])
        ):
            return Decision(node, "reuse", [f"unchanged, provided that {_IF_THE_SAME}"], unchanged=True)
        if not node.pending and "weights" in node.identity["inputs"]:
            return Decision(node, "build", [_SAME_WEIGHTS], keeps_weights=True)
        run = None if node.pending or node.partition else activity(node.store, node.fingerprint)
        if run and (run.running or run.step):
            return Decision(node, "build", [run.progress])
        reasons = self._changes(node, last) if last else ["a new file" if node.partition else "never built"]
        if last and node.pending and not self._edited(node, last):
            reasons.append(f"it is reused if {_IF_THE_SAME}")
        return Decision(node, "build", reasons + kind_of(node.asset).remarks(node) + _training_remarks(node))

    def _changes(self, node: Node, last: Record) -> list[str]:
        if not node.pending and last["fingerprint"] == node.fingerprint:
            return ["its stored result is missing or damaged"]
        changes = ["lm_assets builds it differently now"] if last["version"] != node.kind.version else []
        changes += self._changed_settings(node, last)
        if files := _differing(last["files"], node.files):
            changes += [f"{name} was {_edit_of(name, last['files'], node.files)}" for name in files[:_NAMED]]
            return changes + ([f"so were {len(files) - _NAMED:,} more files"] if files[_NAMED:] else [])
        inputs = _differing(_keyed(last), replace_nodes(node.inputs, _key))
        inputs = ["raw_corpus"] if "raw_corpus" in inputs else inputs
        return changes + [_INPUTS.get(key, f"{key} changed") for key in inputs]

    def _changed_settings(self, node: Node, last: Record) -> list[str]:
        changes, resolved = [], node.graph.resolved
        for key in _changed_keys(node, last):
            was, now = (stored_setting(side, key) for side in (last["settings"], node.settings))
            old, new = (json.dumps(value)[:60] for value in (was, now))
            in_recipe = key.partition(".")[0] in Recipe.keys() and key != "train.precision"  # noqa: SIM118
            if not (in_recipe and leaves_to_default(resolved.store.project, node.recipe, key)):
                changes.append(f"{key} changed from {old} to {new}")
            elif was == stored_setting({}, key) and was not in (None, []):  # These are derived defaults.
                changes.append(f"the default of {key} changed from {old} to {new}")
            else:
                changes.append(f"{key} changed from {old} to its default, {new}")
            if key == "train.precision" and resolved.recipe.train.precision == "auto":
                on_gpus = resolved.backend.remote_device == "gpu"
                where = "the GPUs of a cluster" if on_gpus else "this machine"
                changes[-1] += f", which is what `auto` is on {where}"
        return changes

    def _edited(self, node: Node, last: Record) -> bool:
        """Whether its settings or direct inputs have changed, apart from upstream results and libraries."""
        now = replace_nodes(node.inputs, lambda *_: "0" * 32)
        built = {key for key in now if now[key] != node.inputs[key]}
        old, new = (
            {key: _without_hashes(value) if key in built else value for key, value in inputs.items()}
            for inputs in (_keyed(last), now)
        )
        return bool(_changed_keys(node, last) or set(_differing(old, new)) - {"libraries"})

    def _is_only_upgraded(self, node: Node) -> bool:
        """Whether it differs from its last build by nothing but a new release of lm_assets or a library."""
        if not (last := self._last(node)) or self._edited(node, last):
            return False
        used = set(re.findall("[0-9a-f]{32}", json.dumps([last["inputs"], last.get("contents")])))

        def as_before(need: Node, by_content: bool) -> bool:
            if _key(need, by_content) in used:
                return True
            if need.hidden:  # It has no record, so it is as before if the trained models behind it are.
                models = [model for model in with_upstream([need]) if model.asset in trained_assets()]
                return bool(models) and all(self._only_upgraded(model) for model in models)
            before = self._last(need)
            return bool(before and before["fingerprint"] in used and self._only_upgraded(need))

        outcomes: list[bool] = []
        replace_nodes(node.inputs, lambda need, by_content: outcomes.append(as_before(need, by_content)))
        return all(outcomes)


def _changed_keys(node: Node, last: Record) -> list[str]:
    """A null within a setting says no more than its absence. A deferred node may yet get more settings."""
    old, new = _without_nulls(last["settings"]), _without_nulls(node.settings)
    keys = [key for key in _differing(old, new) if key in new or not isinstance(node, DeferredNode)]
    if last["version"] == node.kind.version:
        return keys
    # A newer version may record more of what it derives from the recipe, under names with no dot.
    return [key for key in keys if key in old or "." in key]


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _training_remarks(node: Node) -> list[str]:
    """For a model: the length of its run, the checkpoint that it starts from, and any run that it leaves."""
    graph, resolved, train = node.graph, node.graph.resolved, node.graph.resolved.recipe.train
    if node.asset != resolved.recipe.result_asset:
        return []
    index, remarks, warm_start = graph.node("training_set").stored(), [], None
    if index or not train.epochs:
        budget = budget_of(resolved, expected_sizes(graph))
        proviso = " if examples are full blocks" if train.tokens and not index else ""
        remarks.append(f"{budget.steps:,} steps with {budget.warmup:,} of warmup{proviso}")
    if resolved.recipe.trains_vision and resolved.has_images:
        remarks.append("images are encoded as each step runs, since `images.train` changes their features")
    if index and not node.pending:
        warm_start = WarmStart(resolved, node.identity, index.metrics, known_runs(node.store, node.asset))
        remarks += warm_start.remarks()
    return remarks + other_stopped_run(node, warm_start)


def _key(node: Node, by_content: bool) -> str | None:
    """How a node appears in the fingerprints after it. None where that is not known yet."""
    try:
        return node.content if by_content else node.fingerprint
    except Pending:
        return None


def _keyed(record: Record) -> dict[str, Any]:
    """A build's inputs, as they went into its fingerprint."""
    text = json.dumps(record["inputs"])
    for fingerprint, content in record.get("contents", {}).items():
        text = text.replace(fingerprint, content)
    inputs = json.loads(text)
    reissued = ("weights", "tokenizer", "template") if "weights" in inputs else ()
    return {key: value for key, value in inputs.items() if key not in reissued}


def _without_hashes(value: Any) -> str:
    """A list may be in the order of its hashes, so its order is dropped with them."""
    items = value if isinstance(value, list) else [value]
    return "\n".join(sorted(re.sub("[0-9a-f]{32}", "", json.dumps(item)) for item in items))


def _edit_of(name: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    return "added" if name not in old else "edited" if name in new else "removed"


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]
