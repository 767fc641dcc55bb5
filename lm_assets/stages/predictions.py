"""One model's side of one evaluation. The base's names no recipe, so all recipes share it."""

from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from lm_assets.data.sources import files_of
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.schema import Evaluation, Source
from lm_assets.stages import launch
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.stages.raw_corpus import Snapshot
from lm_assets.store.hashing import hash_value

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph", entry: Evaluation, side: str, questions: Node | None) -> Node:
    """Without `questions`, it runs the entry's harness task."""
    store, tokenizing = graph.store, graph.tokenizing
    models = {"base": graph.node("base_weights")}
    if side == "trained":
        models["trained"] = graph.node(graph.recipe.result_asset)
    form = tokenizing.settings | tokenizing.inputs | {"train.precision": graph.precision}
    form |= settings_of("model", graph.model, ("quantize",))
    needs = models | ({"questions": questions} if questions else {})
    inputs: dict[str, Any] = {name: need.fingerprint for name, need in needs.items()}
    options: dict[str, Any] = {"form": hash_value(form)}
    own_task = (entry.task or "").lower().endswith((".yaml", ".yml"))
    if entry.task:
        options = {"task": entry.task, "shots": entry.shots, "limit": entry.limit}
        inputs["task"] = [options, _harness_version(), _task_files(graph, entry.task) if own_task else None]

    def build(work: Work) -> dict[str, Any]:
        work.log(f"Scoring the {side} model on {entry.label}.")
        folders = {name: work.result(need).path for name, need in needs.items()}
        model = models[side].fingerprint
        job = graph.job("harness" if entry.task else "predict", work, run=store.run_folder(model), **folders)
        job = replace(job, options=options, run_url=store.run_url(model))
        if own_task:  # Its files are on this machine alone.
            return launch.run_job(
                replace(job, folders=job.folders | {"project": str(store.project)}), work.log
            )
        return graph.run(job, work)

    return Node(graph.name, "predictions", 1, form, inputs, build, [*needs.values()], gpu=True, hidden=True)


def _harness_version() -> str:
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        raise UserError(
            "evaluation: `task` needs lm-evaluation-harness; run `pip install lm-eval`."
        ) from None


def _task_files(graph: "Graph", task: str) -> list[str]:
    """The hashes of a task's own file, and of the local data that it names."""
    path = graph.store.project / task
    try:
        pending = [(YAML(pure=True).load(path).get("dataset_kwargs") or {}).get("data_files") or []]
    except Exception as error:
        raise UserError(f"evaluation: the task {task} cannot be read ({first_line(error)}).") from None
    hashes = [graph.store.file_hashes.of(file) for file in [path, *sorted(path.parent.glob("*.py"))]]
    for named in pending:
        if not isinstance(named, str):
            pending += named.values() if isinstance(named, dict) else named
        elif "://" not in named:
            files = files_of(graph.store.project, Source(named), f"evaluation: {task}")
            hashes += [Snapshot.take(graph.store, file).digest for file in files]
    return hashes
