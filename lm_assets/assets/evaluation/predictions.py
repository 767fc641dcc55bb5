"""One model's side of one evaluation. The base's names no recipe, so all recipes share it."""

from importlib import metadata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from lm_assets.assets.evaluation.rollouts import EvaluationRollouts
from lm_assets.backends.local import LocalBackend
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.sources import files_of
from lm_assets.engine.node import Content, Kind, Node, Nodes, Work
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Evaluation, Source
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store
from lm_assets.worker.job import HarnessTask, JobImages, PredictTask, SamplingServer
from lm_assets.worker.metrics import HarnessMetrics, PredictMetrics

_REPLY_READING = 1
"""Raised when the same tokens would be parsed otherwise. The kept answers are then read again."""


class Predictions(Kind[PredictMetrics]):
    name = "predictions"
    gpu = True


def node(graph: Nodes, entry: Evaluation, side: str, questions: Node | None, features: Node | None) -> Node:
    """Without `questions`, it runs the entry's harness task. `features` are those of their images."""
    resolved, tokenizer = graph.resolved, graph.resolved.tokenizer
    models = {"base": graph.node("base_weights")}
    if side == "trained":
        models["trained"] = graph.node(resolved.recipe.result_asset)
    form = tokenizer.settings | tokenizer.inputs | {"train.precision": resolved.precision}
    form |= settings_of("model", resolved.model, ("quantize",)) | resolved.expert_settings
    inputs: dict[str, Any] = models | ({"questions": Content(questions)} if questions else {})
    inputs |= {"reply_reading": _REPLY_READING} if entry.generates else {}
    task_file = (entry.task or "").lower().endswith((".yaml", ".yml"))
    if entry.task:
        options = {"task": entry.task, "shots": entry.shots, "limit": entry.limit}
        options |= settings_of("evaluation", entry, ("chat_template",))
        options |= {"rows": "sampled"} if entry.limit else {}
        files = _task_files(resolved.store, entry.task) if task_file else None
        inputs["task"] = [options, _harness_version(), files]
    rollouts = EvaluationRollouts(graph, entry) if entry.metric == "environment" else None
    inputs |= rollouts.inputs if rollouts else {}
    if sampler := SamplingServer.of(entry.sampler, "evaluation.sampler"):
        form["evaluation.sampler"] = sampler.server.name
    has_images = bool(questions and "processor" in questions.inputs)
    if sampler and has_images:
        raise UserError("evaluation.sampler: is sent only text, and the rows have images; remove it.")

    def images(work: Work, asked: Path) -> JobImages | None:
        stored = [work.result(features).path] if features else []
        return JobImages(resolved.image_setup, [asked], stored) if has_images else None

    def build(work: Work) -> PredictMetrics | HarnessMetrics:
        work.log(f"Scoring the {side} model on {entry.label}.")
        base = work.result(models["base"]).path
        trained = work.result(models["trained"]).path if side == "trained" else None
        if questions:
            run = resolved.run_folder(models[side].fingerprint)
            version = {"version": Predictions.version} if Predictions.version > 1 else {}
            cached_as = hash_value(form | version)
            asked = work.result(questions).path
            asking = PredictTask(trained, asked, run, cached_as, images(work, asked), sampler)
            if rollouts:
                return rollouts.play(asking, base, work)
            return resolved.backend.run(resolved.job(asking, work.folder, base), work.log)
        project = resolved.store.project if task_file else None
        task = HarnessTask(trained, entry.task or "", entry.shots, entry.limit, project, entry.chat_template)
        here = task_file and not resolved.backend.shares_files
        backend = LocalBackend(resolved.store) if here else resolved.backend
        return backend.run(resolved.job(task, work.folder, base), work.log)

    return Predictions().hidden_node(graph, build, inputs, form, waits_for=[features] if features else [])


def _harness_version() -> str:
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        raise UserError(
            "evaluation: `task` needs lm-evaluation-harness; run `pip install lm-eval`."
        ) from None


def _task_files(store: Store, task: str) -> list[str]:
    """The hashes of a task's file, and of the local data that it names."""
    path = store.project / task
    try:
        pending = [(YAML(pure=True).load(path).get("dataset_kwargs") or {}).get("data_files") or []]
    except Exception as error:
        raise UserError(f"evaluation: the task {task} cannot be read ({first_line(error)}).") from None
    hashes = [store.file_hashes.of(file) for file in [path, *sorted(path.parent.glob("*.py"))]]
    for named in pending:
        if not isinstance(named, str):
            pending += named.values() if isinstance(named, dict) else named
        elif "://" not in named:
            files = files_of(store.project, Source(named), f"evaluation: {task}")
            hashes += [Snapshot.take(store, file).digest for file in files]
    return hashes
