"""Which asset holds a recipe's result as a plain transformers model, and the processor that goes with it."""

import shutil
from pathlib import Path

from lm_assets.data.images.families import why_blind
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.families.file_patterns import PROCESSOR, matching
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value


def plain_model(lineage: list[Recipe]) -> str:
    """The asset that holds the first recipe's result as a plain transformers model."""
    return "merged_model" if lineage[0].adapter or shares_weights(lineage) else "trained_model"


def shares_weights(lineage: list[Recipe]) -> bool:
    origin = lineage[-1].model
    shared = origin.init == "random" and origin.config.get("model_type") == "shared_llama"
    return shared and not any(recipe.adapter for recipe in lineage)


def processor_input(resolved: ResolvedRecipe) -> dict[str, str]:
    """Nothing for a text model. A Hub model's are identified by its commit, so that a plan fetches none."""
    files = resolved.processor
    return {"processor": files.revision or hash_value(files.description["files"])} if files else {}


def copy_processor(resolved: ResolvedRecipe, folder: Path) -> None:
    for name, path in matching(resolved.processor.folder(), PROCESSOR).items() if resolved.processor else ():
        shutil.copyfile(path, folder / name)
    if resolved.resolution and resolved.processor and not why_blind(resolved.processor.config):
        resolved.image_setup.save(folder)
