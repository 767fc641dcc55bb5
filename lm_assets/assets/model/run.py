"""Runs the training job of a model's node, and keeps the record from which it can be finished or exported."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, cast

from lm_assets.assets.base.answering_model import server_identity
from lm_assets.assets.base.base_weights import copy_result
from lm_assets.assets.base.plain_model import copy_processor, processor_input
from lm_assets.assets.data.image_features import may_change_tower
from lm_assets.assets.data.output_files import calibration_questions
from lm_assets.assets.data.training_set import for_worker
from lm_assets.assets.model.card import write_card
from lm_assets.assets.model.rollout_inputs import local_judge
from lm_assets.assets.model.starting_adapter import base_name, starting_folder
from lm_assets.assets.model.warm_start import WarmStart
from lm_assets.data.output.spec import OUTPUT_FORMAT, OutputSpec
from lm_assets.engine.node import Content, Node, Pending, Work
from lm_assets.engine.resolve.recorded import RecordedRecipe, describe_recipe, kept_svd_file
from lm_assets.errors import UserError
from lm_assets.models.export.tokenizer_files import save_tokenizer
from lm_assets.recipe.schema.named_model import server_of
from lm_assets.store.atomic import copy_file
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.result import CARD
from lm_assets.store.runs import known_runs, save_record, unfinished_runs
from lm_assets.worker.job import Baseline, CalibrateTask, ModelOutput, TrainTask
from lm_assets.worker.metrics import TrainingMetrics


class TrainedMetrics(TrainingMetrics):
    sample: list[tuple[str, bool]]
    processor: NotRequired[str]
    """Identifies the processor files that lie beside a multimodal model's weights."""
    output: NotRequired[str]
    """Identifies the `output` that is saved with it."""


def build_model(node: Node, work: Work) -> TrainedMetrics:
    """It reads nothing of the project but `node.graph`, which may come from a recipe or from a record."""
    if weights := node.identity["inputs"].get("weights"):
        return _amended(node, weights, work)
    graph, resolved = node.graph, node.graph.resolved
    sizes = work.result(graph.node("training_set")).metrics
    record_run(node)
    warm_start = WarmStart(resolved, node.identity, sizes, known_runs(node.store, node.asset))
    warm_start.take_over(work.log)
    for remark in [*warm_start.remarks(), *other_stopped_run(node, warm_start)]:
        work.log(f"{remark[0].upper()}{remark[1:]}.")
    metrics: TrainedMetrics = {**_train(node, work), "sample": sizes["sample"]}
    metrics["trackers"] = {name: _portable(link) for name, link in metrics["trackers"].items()}
    if "output" in sizes:
        metrics["output"] = sizes["output"]
    write_card(graph, work, training=metrics)
    if resolved.recipe.adapter and "images" in sizes:
        resolved.image_setup.save(work.folder)
    if not resolved.recipe.adapter and (processor := processor_input(resolved)):
        copy_processor(resolved, work.folder)
        metrics["processor"] = processor["processor"]
    return metrics


def record_run(node: Node) -> None:
    """Writes the run's record. Each later build updates it, since thresholds and exports may change."""
    if isinstance(resolved := node.graph.resolved, RecordedRecipe) or not node.store.writable:
        return
    nodes = {key: value.node if isinstance(value, Content) else value for key, value in node.inputs.items()}
    record = {
        "recipe": node.recipe,
        "identity": node.identity,
        "input_assets": {key: need.asset for key, need in nodes.items() if isinstance(need, Node)},
        "sources": node.graph.node("training_set").subject,
    }
    record |= {"image_features": [need.fingerprint for need in node.waits_for]} if node.waits_for else {}
    save_record(node.store, record | describe_recipe(resolved))


def other_stopped_run(node: Node, warm_start: WarmStart | None) -> list[str]:
    """A remark on the recipe's latest stopped run, if building `node` would not continue it."""
    continued = {warm_start.fingerprint, *(start.run for start in warm_start.starts)} if warm_start else ()
    for run in sorted(unfinished_runs(node.store, [node.asset]), key=lambda run: run.days):
        if not run.record or run.record["recipe"] != node.recipe or run.fingerprint in continued:
            continue
        # Until the data is built, a run with the same settings may turn out to be this one.
        identity, name = run.record["identity"], run.fingerprint[:12]
        if identity["asset"] == node.asset and (warm_start or identity["settings"] != node.settings):
            stopped = f"a run of this recipe with other settings or data stopped at step {run.step:,}"
            return [f"{stopped}, and `lm-assets resume {name}` finishes it"]
    return []


def baseline_key(node: Node) -> str | None:
    """The key of the note that holds the starting model's validation loss, if other runs can share it."""
    graph, resolved, recipe = node.graph, node.graph.resolved, node.graph.resolved.recipe
    if recipe.objective.type != "sft":
        return None
    try:
        keys = [graph.node("base_weights").fingerprint, graph.node("training_set").content]
        keys += [start.fingerprint] if (start := node.inputs.get("starting_adapter")) else []
    except Pending:
        return None
    # In bf16, an adapter's frozen base is rounded and a fully trained one is not.
    form = [resolved.precision, node.asset, node.kind.version, recipe.model.quantize]
    form += ["4-bit experts"] if resolved.quantizes_experts else []
    return f"baselines/{hash_value([*keys, [*form, resolved.tokenizer.settings], resolved.tokenizer.inputs])}"


def _train(node: Node, work: Work) -> TrainingMetrics:
    graph, resolved, recipe, store = node.graph, node.graph.resolved, node.graph.resolved.recipe, node.store
    folders = {
        key: work.result(node.inputs[key]).path
        for key in ("base_weights", "svd_checkpoint", "reference_scores", "teacher")
        if key in node.inputs
    }
    if (served := server_of(recipe.objective.judge)) and server_identity(served) != node.identity["inputs"][
        "judge"
    ]:
        raise UserError(
            "objective.judge: its `extra_body` may hold a key, and so is not in the run's record. "
            "Finish the run with `lm-assets build` and its recipe."
        )
    baseline = baseline_key(node)
    known = (store.note(baseline) or {}).get("figures") if baseline else None
    task = TrainTask(
        for_worker(graph, work),
        resolved.run_folder(work.fingerprint),
        recipe.tracking,
        resolved.name,
        *base_name(graph),
        baseline=known and Baseline(**known),
        svd=folders.get("svd_checkpoint"),
        svd_file=_keep_svd_file(node),
        objective=recipe.objective,
        reference=folders.get("reference_scores"),
        rewards=tuple(resolved.rewards),
        judge=work.result(judge).path if (judge := local_judge(node.inputs)) else None,
        agent=resolved.agent,
        teacher=folders.get("teacher"),
        starting_adapter=starting_folder(graph, work, node.inputs),
        output=_output(node, work),
    )
    job = resolved.job(task, work.folder, folders["base_weights"])
    metrics = resolved.backend.run(job, work.log, recipe.train.processes)
    if baseline and "base_val_loss" in metrics and not known:
        answer = metrics["held_out"]["before"] if "held_out" in metrics else None
        store.set_note(baseline, {"figures": vars(Baseline(metrics["base_val_loss"], answer))})
    return metrics


def _keep_svd_file(node: Node) -> Path | None:
    if not (digest := node.identity["inputs"].get("svd_file")):
        return None
    source, kept = node.graph.resolved.svd_file, kept_svd_file(node.store, node.fingerprint)
    if source and source != kept:
        copy_file(source, kept)
    if not kept.exists() or hash_file(kept) != digest:
        raise UserError(
            "adapter.eva.file: is not the file that this run began with; put that back, and build."
        )
    return kept


def _output(node: Node, work: Work) -> ModelOutput | None:
    index = work.result(node.graph.node("training_set"))
    spec = OutputSpec.read(index.path) if "output" in index.metrics else None
    return ModelOutput(spec, calibration_questions(index.path)) if spec else None


def _amended(node: Node, weights: str, work: Work) -> TrainedMetrics:
    """Stored weights, with the tokenizer, processor and `output` that the recipe has now."""
    resolved = node.graph.resolved
    if not (stored := node.store.find(node.asset, weights)):
        raise UserError("The weights that this result reuses have just been removed; run again.")
    work.log("The tokens are unchanged, so the same weights get the new template, tokenizer or `output`.")
    stored, metrics = node.store.mend(stored), dict(stored.metrics)
    metrics.pop("output", None)
    if output := _output(node, work):
        metrics["output"] = resolved.output_key
    if output and not output.questions:
        output.spec.write(work.folder)
    elif output:
        base = work.result(node.graph.node("base_weights")).path
        has_images = "images" in work.result(node.graph.node("training_set")).metrics
        images = for_worker(node.graph, work).images if has_images else None
        if images and may_change_tower(resolved.recipe):
            images = replace(images, features=[])
        task = CalibrateTask(stored.path, output, images)
        resolved.backend.run(resolved.job(task, work.folder, base), work.log)
    copy_result(stored, work.folder, without={CARD, OUTPUT_FORMAT})
    save_tokenizer(resolved.tokenizer.load(), resolved.tokenizer.files.folder(), work.folder)
    if "processor" in metrics:
        copy_processor(resolved, work.folder)
    write_card(node.graph, work, training=cast(TrainedMetrics, metrics))
    return cast(TrainedMetrics, metrics)


def _portable(link: str) -> str:
    """A tracker's address, or its folder as seen from the project's."""
    _, store, rest = link.rpartition(f"{os.sep}.lm_assets{os.sep}")
    return store[1:] + rest
