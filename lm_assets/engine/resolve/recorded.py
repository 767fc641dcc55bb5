"""A recipe as a run's record has it. It reads none of the project's recipes, templates or functions."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_assets.agents.spec import AgentSpec
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.tokenizer import RecipeTokenizer
from lm_assets.evaluation.rewards import Reward
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.recipe.stored import dump_recipe, restore_recipe
from lm_assets.store.store import Store

_FILES = ("tokenizer", "pretrained", "processor")


def describe_recipe(resolved: ResolvedRecipe) -> dict[str, Any]:
    """The part of a run's record that `RecordedRecipe` reads."""
    return {
        "lineage": list(map(dump_recipe, resolved.lineage)),
        "max_length": resolved.max_length,
        "output": resolved.output_key,
        "rewards": [reward.code for reward in resolved.rewards],
        **({"agent": resolved.agent.to_json()} if resolved.agent else {}),
    } | describe_model(resolved.tokenizer, resolved.pretrained, resolved.processor)


def describe_model(
    tokenizer: RecipeTokenizer, pretrained: ModelFiles | None, processor: ModelFiles | None
) -> dict[str, Any]:
    files = zip(_FILES, (tokenizer.files, pretrained, processor), strict=True)
    described = {key: source and _describe_files(source) for key, source in files}
    return described | {"tokenizer_setup": asdict(tokenizer.full_setup)}


def _describe_files(files: ModelFiles) -> dict[str, Any]:
    """The store keeps a copy of a folder's files. A Hub model's processor is known by its commit alone."""
    named = {"key": files.key, "name": files.name, "with_code": files.with_code}
    if files.of_processor and files.revision:
        return named | {"revision": files.revision, "of_processor": True}
    if not (files.commit or files.recorded):
        files.folder()
    return named | {"of_processor": files.of_processor, "recorded": files.description}


class RecordedRecipe(ResolvedRecipe):
    def __init__(self, store: Store, name: str, record: dict[str, Any]) -> None:
        super().__init__(store, name, list(map(restore_recipe, record["lineage"])))
        files = {key: record[key] and ModelFiles(store, **record[key]) for key in _FILES}
        self.parent, self.pretrained, self.processor = None, files["pretrained"], files["processor"]
        self.tokenizer = RecipeTokenizer(files["tokenizer"], TokenizerSetup(**record["tokenizer_setup"]))
        identity = record["identity"]
        self.max_length, self.precision = record["max_length"], identity["settings"]["train.precision"]
        self.quantizes_experts = stored_setting(identity["settings"], "model.quantize_experts")
        self.output_key = record.get("output")
        self.image_features: list[str] = record.get("image_features", [])
        self.rewards = list(map(Reward, self.recipe.objective.reward_functions, record["rewards"]))
        agent = record.get("agent")
        self.agent = agent and AgentSpec.from_json(agent, str(store.project.absolute()))
        self.svd_file = kept if (kept := kept_svd_file(store, identity["fingerprint"])).exists() else None


def kept_svd_file(store: Store, fingerprint: str) -> Path:
    """Where a run keeps its copy of `adapter.eva.file`."""
    return store.run_folder(fingerprint) / "eva_svd.bin"
