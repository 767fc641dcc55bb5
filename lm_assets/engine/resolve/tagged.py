"""A tag where a recipe names a model."""

from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.models.families.file_patterns import CODE, CONFIG, PROCESSOR, TOKENIZER, matching
from lm_assets.store.atomic import copy_file
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags


def tagged_model(store: Store, name: str) -> Result | None:
    """A folder keeps its name, and a tag's name comes before a Hub id."""
    if "/" in name or (store.project / name).is_dir() or not (tag := current_tags(store).get(name)):
        return None
    if not (model := store.find(tag.models[0]["asset"], tag.models[0]["fingerprint"])):
        raise UserError(f"The model of the tag `{name}` is missing or damaged; build its recipe again.")
    return model


def config_and_tokenizer(store: Store, model: Result) -> Path:
    """A folder with a model's small files. An adapter has its base's config, and its own tokenizer."""
    if model.manifest["asset"] != "lora_adapter":
        return model.path
    if not (folder := store.root / "model_files" / model.fingerprint).joinpath("config.json").exists():
        if not (base := store.find("base_weights", model.manifest["inputs"]["base_weights"])):
            raise UserError(f"The base of the model {model.fingerprint[:12]} is missing or damaged.")
        files = matching(model.path, TOKENIZER + CONFIG) | matching(base.path, CODE + PROCESSOR)
        for name, path in (
            files | {"config.json": base.path / "config.json"}
        ).items():  # The config comes last.
            copy_file(path, folder / name)
    return folder
