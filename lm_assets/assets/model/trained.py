"""lora_adapter and trained_model: one training run."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired

from lm_assets.assets import pictures
from lm_assets.assets.base.base_weights import copy_result
from lm_assets.assets.base.processor import copy_processor, processor_input
from lm_assets.assets.data.training_set import first_shard, for_worker
from lm_assets.assets.earlier_keys import Successor
from lm_assets.assets.model import feedback
from lm_assets.assets.model.card import write_card
from lm_assets.assets.model.requirements import check_quantization, require_extras
from lm_assets.assets.model.starting_adapter import base_name, lent_adapter, starting_folder, starting_inputs
from lm_assets.assets.model.summary import kept_checkpoints, training_summary
from lm_assets.assets.model.svd_checkpoint import SvdCheckpoint, ignored_anew
from lm_assets.assets.model.warm_start import CarryingOn, budget_of, checkpoints_of
from lm_assets.assets.sweep.pausing import mark_pause
from lm_assets.engine.kind import AssetKind, Nodes, Shown
from lm_assets.engine.node import Content, Node, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.models.export.tokenizer_files import save_tokenizer
from lm_assets.models.families.configs import expert_count
from lm_assets.recipe.fingerprinting import own_keys, settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.outputs import output_path
from lm_assets.store.result import CARD, Result
from lm_assets.store.run_identities import known_runs, note_identity
from lm_assets.store.runs import record_run
from lm_assets.training.optim.schedule import branching_step
from lm_assets.worker.job import Baseline, TrainTask
from lm_assets.worker.metrics import TrainingMetrics

_EXPERTS, _END_OF_TURN = "experts", "adapter.train_end_of_turn"


class TrainedMetrics(TrainingMetrics):
    sample: list[tuple[str, bool]]
    processor: NotRequired[str]
    """Identifies the processor files that lie beside a wrapped model's weights."""


class _Trained(AssetKind[TrainedMetrics]):
    """Raising its version retrains every model. A change of behaviour is a new key instead."""

    gpu = trained = True
    counted = ("tokens",)
    headline = ("val_loss", "base_val_loss", "val_reward", "val_accuracy", "train_loss", "loss_curve")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        if lineage[0].result_asset != self.name:
            return None
        return [
            "base_weights",
            "training_set",
            *(["svd_checkpoint"] if SvdCheckpoint().inputs(lineage) else []),
            *(["reference_scores"] if lineage[0].objective.uses_reference_scores else []),
        ]

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        teaching = feedback.teaching_asset(resolved)
        return [*filter(None, [teaching]), *lent_adapter(resolved)]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        train, adapter = recipe.train, recipe.adapter
        if not (train.keep_best or train.patience):
            train = replace(train, validate_every=None)
        sections: dict[str, Any] = {
            "train": train,
            "train.galore": train.galore,
            "objective": feedback.without_files(recipe.objective),
        }
        if adapter:
            eva = replace(adapter.eva, file=None)
            sections |= {
                "adapter": replace(adapter, start_from=None),
                "adapter.eva": eva,
                "adapter.adalora": adapter.adalora,
            }
        found = settings_of("model", recipe.model, ("quantize", "add_tokens", "router_loss"))
        for prefix, section in sections.items():
            found |= settings_of(prefix, section, own_keys(prefix, section))
        return found

    def node(self, graph: Nodes) -> Node:
        resolved, recipe, store = graph.resolved, graph.resolved.recipe, graph.resolved.store
        require_extras(recipe)
        inputs: dict[str, Any] = {asset: graph.node(asset) for asset in self.inputs(resolved.lineage) or ()}
        inputs["training_set"] = Content(inputs["training_set"])
        if svd_file := _svd_file(resolved):
            inputs["svd_file"] = store.file_hashes.of(svd_file)
        inputs |= feedback.feedback_inputs(graph, rewards := feedback.rewards(resolved))
        inputs |= starting_inputs(graph)
        check_quantization(resolved)
        processor = {} if recipe.adapter else processor_input(resolved)

        def build(work: Work) -> TrainedMetrics:
            if weights := node.identity["inputs"].get("weights"):
                return _with_new_tokenizer(graph, weights, work)
            record_run(store, work.fingerprint, {"recipe": resolved.name, "inputs": node.identity["inputs"]})
            note_identity(store, node.identity)
            sizes = work.result(graph.node("training_set")).metrics
            CarryingOn(resolved, node.identity, sizes, known_runs(store, self.name)).take_over(work.log)
            return self._train(graph, work, node.identity["settings"], rewards, inputs)

        def reissue(stored: Result) -> dict[str, Any]:
            """The same tokens give the same weights, but the result also holds the template."""
            now, shard = resolved.tokenizer.inputs, first_shard(store, stored.manifest)
            if ignored := ignored_anew(recipe, stored.metrics.get("ranks", ())):
                return ignored | now
            then = shard and {key: value for key, value in shard["inputs"].items() if key in now}
            stale = (shard and then != now) or stored.metrics.get("processor") not in (
                None,
                *processor.values(),
            )
            return {"weights": stored.fingerprint, **now, **processor} if stale else {}

        def after(result: Result) -> None:
            index = graph.node("training_set").stored()
            also = branching_step(budget_of(resolved, index.metrics), bool(recipe.adapter)) if index else None
            checkpoints_of(store, result.fingerprint).keep(recipe.train.keep_checkpoints, also=also)
            mark_pause(store, resolved.name, None)

        settings = {"train.precision": resolved.precision}
        node = _keyed(resolved, self.new_node(graph, build, inputs, settings, reissue=reissue, after=after))
        node.names = feedback.teacher_name(recipe.objective)
        return node

    def _train(
        self,
        graph: Nodes,
        work: Work,
        settings: dict[str, Any],
        rewards: list[Reward],
        inputs: dict[str, Any],
    ) -> TrainedMetrics:
        resolved, recipe, store = graph.resolved, graph.resolved.recipe, graph.resolved.store
        base, data = work.result(graph.node("base_weights")), graph.node("training_set")
        start, scored = baseline_key(graph), recipe.objective.uses_reference_scores
        known = (store.note(start) or {}).get("figures") if start else None
        task = TrainTask(
            for_worker(graph, work),
            resolved.run_folder(work.fingerprint),
            recipe.tracking,
            resolved.name,
            *base_name(graph),
            baseline=known and Baseline(**known),
            svd=work.result(graph.node("svd_checkpoint")).path if SvdCheckpoint().inputs([recipe]) else None,
            svd_file=_svd_file(resolved),
            objective=recipe.objective,
            reference=work.result(graph.node("reference_scores")).path if scored else None,
            rewards=tuple(rewards),
            teacher=work.result(inputs["teacher"]).path if "teacher" in inputs else None,
            starting_adapter=starting_folder(graph, work, inputs),
        )
        job = resolved.job(task, work.folder, base.path)
        if job.adapter and _END_OF_TURN not in settings:  # A run that began without the row ends without it.
            job = replace(job, adapter=replace(job.adapter, train_end_of_turn=False))
        metrics = resolved.backend.run(job, work.log, recipe.train.processes)
        if start and "base_val_loss" in metrics and not known:
            answer = metrics["held_out"]["before"] if "held_out" in metrics else None
            store.set_note(start, {"figures": vars(Baseline(metrics["base_val_loss"], answer))})
        metrics["trackers"] = {name: _portable(link) for name, link in metrics["trackers"].items()}
        write_card(graph, work, training=metrics)
        found: TrainedMetrics = {**metrics, "sample": work.result(data).metrics["sample"]}
        if not recipe.adapter and (processor := processor_input(resolved)):
            copy_processor(resolved, work.folder)
            found["processor"] = processor["processor"]
        return found

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        metrics: TrainedMetrics = result.metrics
        shown = pictures.sample_metadata(metrics["sample"])
        curves = json.loads((result.path / "losses.json").read_bytes())
        shown["loss_curve"] = pictures.loss_curve(curves)
        for name in curves.keys() & {"margin", "accuracy", "reward"}:
            shown[f"{name}_curve"] = pictures.figure_curve(name, curves[name])
        for name, link in metrics["trackers"].items():
            online = link.startswith("http")
            shown[name] = Shown("url", link) if online else Shown("path", graph.resolved.store.project / link)
        if "ranks" in metrics:
            shown["rank_per_layer"] = pictures.rank_map(metrics["ranks"])
        if "held_out" in metrics:
            shown["held_out"] = Shown("json", metrics["held_out"])
        return shown | feedback.sample_metadata(result)

    def summary(self, graph: Nodes, result: Result, built: bool) -> str:
        resolved = graph.resolved
        lines = training_summary(result.metrics, built and "weights" not in result.manifest["inputs"])
        output = output_path(resolved.store, resolved.name, self.name)
        lines.append(f"The {'adapter' if resolved.recipe.adapter else 'model'} is in {output}")
        adapter, settings = resolved.recipe.adapter, result.manifest["settings"]
        usual = adapter and not (adapter.targets or adapter.start_from)
        if usual and expert_count(resolved.config) and _EXPERTS not in settings:
            lines.append("An earlier release began it, and adapted no expert. `version: 2` trains them too.")
        run = result.manifest["inputs"].get("weights", result.fingerprint)
        if not resolved.recipe.train.stop_at_step and (steps := checkpoints_of(resolved.store, run).steps()):
            lines.append(kept_checkpoints(steps))
        if resolved.recipe.sweep:
            lines.append(f"To build the sweep: dagster asset materialize --select tag:sweep={resolved.name}")
        return "\n".join(lines)


class LoraAdapter(_Trained):
    name = "lora_adapter"
    description = "The trained adapter, as a plain peft folder."


class TrainedModel(_Trained):
    name = "trained_model"
    description = "The trained model, as a transformers folder."


def baseline_key(graph: Nodes) -> str | None:
    """The note of the starting model's validation loss, where other runs would find the same one."""
    resolved, recipe = graph.resolved, graph.resolved.recipe
    if recipe.objective.type != "sft":
        return None
    # In bf16, an adapter's frozen base is rounded and a fully trained one is not.
    kind = LoraAdapter if recipe.adapter else TrainedModel
    form = [resolved.precision, kind.name, kind.version, recipe.model.quantize]
    keys = [graph.node("base_weights").fingerprint, graph.node("training_set").content]
    keys += [node.fingerprint for node in starting_inputs(graph).values()]
    return f"baselines/{hash_value([*keys, [*form, resolved.tokenizer.settings], resolved.tokenizer.inputs])}"


def _keyed(resolved: ResolvedRecipe, node: Node) -> Node:
    """Keeps out of its key what changes nothing for this model, and keeps what the first release made."""
    recipe, settings, later = resolved.recipe, dict(node.settings), set()
    if not expert_count(resolved.config):
        settings.pop("model.router_loss", None)
    elif recipe.adapter and not recipe.adapter.start_from:
        settings[_EXPERTS] = "adapted"
    if settings.get(_END_OF_TURN) == "auto":
        later.add(_END_OF_TURN)

    def adopts(former: Node) -> bool:
        if stored := former.stored():
            return not (_END_OF_TURN in later and stored.metrics.get("unlearned_tokens"))
        return bool(checkpoints_of(node.store, former.fingerprint).names())

    own = replace(node, settings=settings)
    earlier = {key: value for key, value in settings.items() if key not in later}
    return Successor(own, replace(node, settings=earlier), adopts) if later else own


def _with_new_tokenizer(graph: Nodes, weights: str, work: Work) -> TrainedMetrics:
    resolved = graph.resolved
    if not (found := resolved.store.find(resolved.recipe.result_asset, weights)):
        raise UserError("The weights that this result reuses have just been removed; run again.")
    work.log("The tokens are unchanged, so the same weights get the new template or tokenizer.")
    copy_result(resolved.store.mend(found), work.folder, without={CARD})
    save_tokenizer(resolved.tokenizer.load(), resolved.tokenizer.files.folder(), work.folder)
    if "processor" in found.metrics:
        copy_processor(resolved, work.folder)
    write_card(graph, work, training=found.metrics)
    return found.metrics


def _svd_file(resolved: ResolvedRecipe) -> Path | None:
    adapter = resolved.recipe.adapter
    if not (adapter and adapter.uses_svd and adapter.eva.file):
        return None
    if not (path := resolved.store.project / adapter.eva.file).is_file():
        raise UserError(f"adapter.eva.file: there is no file {path}; mend the path.")
    return path


def _portable(link: str) -> str:
    """A tracker's address, or its folder as seen from the project's."""
    _, store, rest = link.rpartition(f"{os.sep}.lm_assets{os.sep}")
    return store[1:] + rest
