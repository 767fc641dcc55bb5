"""A recipe's current model in this process, as it was trained: the recipe may have changed since."""

from typing import Any

from transformers import AutoTokenizer

from lm_assets.assets.training_set import first_shard
from lm_assets.errors import UserError
from lm_assets.models.devices import default_device
from lm_assets.models.loading import load_result, offline
from lm_assets.models.precision import resolve_precision, torch_dtype
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.schema import Model
from lm_assets.store.outputs import current_output
from lm_assets.store.store import Store


def load_output(store: Store, recipe: str, untrained: bool = False) -> tuple[Any, Any]:
    recipes = lineage(store.project, recipe)
    trained = current_output(store, recipe, recipes[0].result_asset)
    if not (base := store.find("base_weights", trained.manifest["inputs"]["base_weights"])):
        raise UserError(f"The base of `{recipe}` is missing or damaged; materialize the recipe again.")
    settings, trusted = trained.manifest["settings"], any(r.model.trust_remote_code for r in recipes)
    source = Model(quantize=settings.get("model.quantize", "none"), trust_remote_code=trusted)
    tokenizer = AutoTokenizer.from_pretrained(trained.path, trust_remote_code=trusted)
    precision = settings["train.precision"]
    dtype = torch_dtype(precision if precision == resolve_precision("auto", "fp16") else "fp32")
    shard = first_shard(store, trained.manifest)
    added = shard["settings"]["model.add_tokens"] if shard else settings.get("model.add_tokens", [])
    folder = None if untrained else trained.path
    with offline():
        model = load_result(base.path, folder, source, tokenizer, added, dtype, default_device())
    return model.eval(), tokenizer
