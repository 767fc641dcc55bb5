"""lora_adapter and trained_model: one training run."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Recipe
from lm_assets.stages.card import write_card
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

# These change how a run goes, and its result only by rounding.
_NOT_IN_FINGERPRINT = {
    *("processes", "micro_batch_tokens", "gradient_checkpointing", "checkpoint_every", "keep_checkpoints"),
    *("sharding", "memory_gb", "file"),
}


def settings(recipe: Recipe) -> dict[str, Any]:
    train, adapter = recipe.train, recipe.adapter
    if not (train.keep_best or train.patience):
        train = replace(train, validate_every=None)
    sections: dict[str, Any] = {"train": train, "train.galore": train.galore}
    if adapter:
        sections |= {"adapter": adapter, "adapter.eva": adapter.eva, "adapter.adalora": adapter.adalora}
    found = settings_of("model", recipe.model, ("quantize", "add_tokens"))
    for prefix, section in sections.items():
        keys = [key for key in section.keys() if f"{prefix}.{key}" not in sections]  # noqa: SIM118
        found |= settings_of(prefix, section, [key for key in keys if key not in _NOT_IN_FINGERPRINT])
    return found


def node(graph: "Graph") -> Node:
    recipe, store = graph.recipe, graph.store
    _require_extras(recipe)
    needs = {asset: graph.node(asset) for asset in graph.layout[recipe.result_asset]}
    inputs = {asset: need.fingerprint for asset, need in needs.items()}
    folders = {}
    if recipe.adapter and recipe.adapter.uses_svd and recipe.adapter.eva.file:
        folders["svd_file"] = store.project / recipe.adapter.eva.file
        if not folders["svd_file"].is_file():
            raise UserError(f"adapter.eva.file: there is no file {folders['svd_file']}; mend the path.")
        inputs["svd_file"] = store.file_hashes.of(folders["svd_file"])

    # In bf16, an adapter's frozen base is rounded and a fully trained one is not.
    form = [graph.precision, recipe.adapter is None, recipe.model.quantize]
    start = hash_value([inputs["base_weights"], inputs["training_set"], form])

    def build(work: Work) -> dict[str, Any]:
        base = work.result(needs["base_weights"]).path
        if "svd_checkpoint" in needs:
            folders["svd"] = work.result(needs["svd_checkpoint"]).path
        job = graph.job("train", work, base=base, run=store.run_folder(work.fingerprint), **folders)
        job = replace(job, base_name=str(base), baseline=store.baseline(start))
        job = replace(job, run_url=store.run_url(work.fingerprint))
        if not graph.parent and recipe.model.init == "pretrained" and not graph.model_files.local:
            job = replace(job, base_name=graph.model_files.name, base_revision=graph.model_files.commit)
        sample = work.result(needs["training_set"]).metrics["sample"]
        metrics = graph.run(job, work, recipe.train.processes)
        if "base_val_loss" in metrics and not job.baseline:
            answer = metrics.get("held_out", {}).get("before")
            store.set_baseline(start, {"loss": metrics["base_val_loss"], "answer": answer})
        write_card(graph, work, training=metrics)
        return metrics | {"sample": sample}

    def after(result: Result) -> None:
        checkpoints_of(store, result.fingerprint).keep(recipe.train.keep_checkpoints)

    resolved = settings(recipe) | {"train.precision": graph.precision}
    return Node(
        graph.name,
        recipe.result_asset,
        1,
        resolved,
        inputs,
        build,
        list(needs.values()),
        gpu=True,
        after=after,
    )


def checkpoints_of(store: Store, fingerprint: str) -> Checkpoints:
    return Checkpoints(store.run_folder(fingerprint), store.run_url(fingerprint))


def _require_extras(recipe: Recipe) -> None:
    for key, wanted, module, extra in (
        ("model.quantize", recipe.model.quantize != "none", "bitsandbytes", "bitsandbytes"),
        ("train.optimizer", recipe.train.optimizer == "adamw_8bit", "bitsandbytes", "bitsandbytes"),
        ("train.optimizer", recipe.train.optimizer == "galore", "galore_torch", "galore-torch"),
        ("tracking.trackers", "tensorboard" in recipe.tracking.trackers, "tensorboard", "tensorboard"),
    ):
        if wanted and not find_spec(module):
            raise UserError(f"{key}: needs {extra}; run `pip install {extra}`, or change the key.")
