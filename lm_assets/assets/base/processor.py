"""The files that prepare a wrapped model's images and sound. They go with its exports, and with no base."""

import shutil
from pathlib import Path

from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.families.configs import is_wrapped
from lm_assets.models.families.file_patterns import PROCESSOR, matching
from lm_assets.store.hashing import hash_value


def processor_input(resolved: ResolvedRecipe) -> dict[str, str]:
    """Nothing for a text model. A Hub model's are told by its commit, so that a plan fetches none."""
    if not (files := _origin(resolved)):
        return {}
    return {"processor": files.commit or hash_value(files.processor().description["files"])}


def copy_processor(resolved: ResolvedRecipe, folder: Path) -> None:
    if files := _origin(resolved):
        for name, path in matching(files.processor().folder(), PROCESSOR).items():
            shutil.copyfile(path, folder / name)


def _origin(resolved: ResolvedRecipe) -> ModelFiles | None:
    if resolved.parent:
        return _origin(resolved.parent)
    return (
        resolved.model_files if resolved.model.init == "pretrained" and is_wrapped(resolved.config) else None
    )
