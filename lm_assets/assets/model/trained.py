"""lora_adapter and trained_model: the result of one training run."""

import heapq
import json
from dataclasses import replace
from operator import itemgetter
from typing import Any

from lm_assets.assets.base.answering_model import AnsweringModel, borrowed_assets
from lm_assets.assets.base.plain_model import processor_input
from lm_assets.assets.data.image_features import feature_nodes
from lm_assets.assets.data.training_set import first_shard
from lm_assets.assets.model.requirements import check_quantization, require_extras, require_memory
from lm_assets.assets.model.rollout_inputs import reward_inputs, without_places
from lm_assets.assets.model.run import TrainedMetrics, build_model, record_run
from lm_assets.assets.model.starting_adapter import lent_adapter, starting_inputs
from lm_assets.assets.model.summary import kept_checkpoints, training_summary
from lm_assets.assets.model.svd_checkpoint import SvdCheckpoint
from lm_assets.assets.model.warm_start import budget_of, checkpoints_of
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import Content, Node, Nodes, ResultOf
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.families.configs import expert_count
from lm_assets.progress import Log
from lm_assets.recipe.fingerprinting import direct_keys, settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.named_model import model_label
from lm_assets.store.outputs import PAUSED, output_path, remove_link, set_link
from lm_assets.store.result import SAMPLES, Result
from lm_assets.training.optim.schedule import branching_step
from lm_assets.training.rollouts.sample_log import read_samples

_SAMPLES_SHOWN = 5


class _Trained(AssetKind[TrainedMetrics]):
    """Raising its version retrains every model. A change of behaviour is a new key instead."""

    gpu = trained = True
    counted = ("tokens",)
    uses = ("image_features",)
    private = ("sample", "held_out")
    headline = (
        *("val_reward", "base_val_reward", "train_reward", "reward_curve"),
        *("val_accuracy", "val_margin", "accuracy_curve", "margin_curve"),
        *("val_loss", "base_val_loss", "train_loss", "loss_curve"),
    )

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
        objective = resolved.recipe.objective
        return [*borrowed_assets(resolved, objective.teacher or objective.judge), *lent_adapter(resolved)]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        train, adapter = recipe.train, recipe.adapter
        if not (train.keep_best or train.patience):
            train = replace(train, validate_every=None)
        objective = without_places(recipe.objective)
        sections: dict[str, Any] = {"train": train, "train.galore": train.galore, "objective": objective}
        if adapter:
            sections |= {
                "adapter": replace(adapter, start_from=None),
                "adapter.eva": replace(adapter.eva, file=None),
                "adapter.adalora": adapter.adalora,
            }
        settings = settings_of("model", recipe.model, ("quantize", "add_tokens", "router_loss"))
        settings |= settings_of("images", recipe.images, ("train",)) if recipe.images else {}
        for prefix, section in sections.items():
            settings |= settings_of(prefix, section, direct_keys(prefix, section))
        return settings

    def node(self, graph: Nodes) -> Node:
        resolved, recipe = graph.resolved, graph.resolved.recipe
        require_extras(recipe)
        inputs: dict[str, Any] = {asset: graph.node(asset) for asset in self.inputs(resolved.lineage) or ()}
        inputs["training_set"] = Content(inputs["training_set"])
        if resolved.svd_file:
            inputs["svd_file"] = resolved.store.file_hashes.of(resolved.svd_file)
        inputs |= reward_inputs(graph) | ({"agent": resolved.agent.identity} if resolved.agent else {})
        if teacher := recipe.objective.teacher:
            inputs["teacher"] = AnsweringModel(
                graph, "objective.teacher", teacher, resolved.has_images
            ).weights
        inputs |= starting_inputs(graph)
        check_quantization(resolved)
        node = self.new_node(
            graph, lambda work: build_model(node, work), inputs, waits_for=feature_nodes(graph)
        )
        node.names = {"teacher": model_label(teacher)} if teacher else {}
        node.settings |= {"train.precision": resolved.precision} | resolved.expert_settings
        if not expert_count(resolved.config):
            node.settings.pop("model.router_loss", None)
        elif recipe.adapter and not recipe.adapter.start_from:
            node.settings["experts"] = "adapted"
        return node

    def amendment(self, node: Node, fingerprint: str) -> dict[str, Any]:
        """The same tokens give the same weights, but not the same template, processor or `output`."""
        resolved = node.graph.resolved
        if not (stored := node.store.find(self.name, fingerprint)):
            return {}
        processor = {} if resolved.recipe.adapter else processor_input(resolved)
        now, shard = resolved.tokenizer.inputs, first_shard(node.store, stored.manifest)
        other_tokenizer = shard and any(shard["inputs"].get(key) != now[key] for key in now)
        other_processor = stored.metrics.get("processor") not in (None, *processor.values())
        output = {"output": resolved.output_key} if resolved.output_key else {}
        differs = other_tokenizer or other_processor or stored.metrics.get("output") != resolved.output_key
        return {"weights": fingerprint, **now, **processor, **output} if differs else {}

    def check_resources(self, node: Node) -> None:
        if not (node.pending or node.stored() or "weights" in node.identity["inputs"]):
            require_memory(node.graph)

    def published(self, node: Node, result_of: ResultOf) -> None:
        resolved, recipe = node.graph.resolved, node.graph.resolved.recipe
        budget = budget_of(resolved, result_of(node.graph.node("training_set")).metrics)
        kept = checkpoints_of(node.store, node.fingerprint)
        kept.keep(recipe.train.keep_checkpoints, also=branching_step(budget, bool(recipe.adapter)))

    def used(self, node: Node, result_of: ResultOf, log: Log) -> None:
        record_run(node)
        # A hidden model is a sweep's variant at a rung. Its link keeps it and its checkpoint from `gc`.
        link = output_path(node.store, node.recipe, PAUSED)
        set_link(node.store, link, result_of(node)) if node.hidden else remove_link(link)

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        metrics: TrainedMetrics = result.metrics
        curves = json.loads((result.path / "losses.json").read_bytes())
        shown = {"sample": Shown("tokens", metrics["sample"])} if metrics.get("sample") else {}
        if "reward" not in curves:  # GRPO's loss is zero by construction, up to rounding.
            shown["loss_curve"] = Shown("curves", ("loss", curves["train"], curves["validation"]))
        for name in curves.keys() & {"margin", "accuracy", "reward"}:
            shown[f"{name}_curve"] = Shown("curves", (name, curves[name], []))
        for name, link in metrics["trackers"].items():
            online = link.startswith("http")
            shown[name] = Shown("url", link) if online else Shown("path", graph.resolved.store.project / link)
        if "ranks" in metrics:
            shown["rank_per_layer"] = Shown("ranks", metrics["ranks"])
        if "held_out" in metrics:
            shown["held_out"] = Shown("json", metrics["held_out"])
        if SAMPLES in result.manifest["files"]:
            for end, pick in (("best", heapq.nlargest), ("worst", heapq.nsmallest)):
                samples = pick(_SAMPLES_SHOWN, read_samples(result.path), key=itemgetter("reward"))
                texts = [{key: sample[key] for key in sample if key != "answer_ids"} for sample in samples]
                shown[f"{end}_samples"] = Shown("json", texts)
        return shown

    def summary(self, graph: Nodes, result: Result, built: bool) -> str:
        resolved, data = graph.resolved, graph.node("training_set").stored()
        lost = data.metrics.get("targets_lost_share", 0) if data else 0
        lines = training_summary(result.metrics, built and "weights" not in result.manifest["inputs"], lost)
        output = output_path(resolved.store, resolved.name, self.name)
        lines.append(f"The {'adapter' if resolved.recipe.adapter else 'model'} is in {output}")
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
