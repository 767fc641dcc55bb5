"""A model in this process, as it was trained: its recipe may have changed or gone since."""

from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer

from lm_assets.assets.data.training_set import first_shard
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.models.hardware.devices import default_device
from lm_assets.models.hardware.precision import resolve_precision, torch_dtype
from lm_assets.models.loading import load_result, offline
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.recipe.schema import Model
from lm_assets.registry.references import recipe_models
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.store import Store


def load_trained(store: Store, trained: Result, untrained: bool = False) -> tuple[Any, Any]:
    """The model and its tokenizer. With `untrained`, the model that its training started from."""
    if not (base := store.find("base_weights", trained.manifest["inputs"]["base_weights"])):
        raise UserError(
            f"The base of the model {trained.fingerprint[:12]} is missing or damaged; build its recipe again."
        )
    settings, shard = trained.manifest["settings"], first_shard(store, trained.manifest)
    trusted = _was_trusted(store, trained, base, shard)
    quantized = {key: stored_setting(settings, f"model.{key}") for key in ("quantize", "quantize_experts")}
    source = Model(**quantized, trust_remote_code=trusted)
    tokenizer = AutoTokenizer.from_pretrained(trained.path, trust_remote_code=trusted)
    precision = settings["train.precision"]
    dtype = torch_dtype(precision if precision == resolve_precision("auto") else "fp32")
    added = shard["settings"]["model.add_tokens"] if shard else settings.get("model.add_tokens", [])
    folder = None if untrained else trained.path
    with offline():
        model = load_result(base.path, folder, source, tokenizer, added, dtype, default_device())
    return model.eval(), tokenizer


def _was_trusted(store: Store, trained: Result, base: Result, shard: dict[str, Any] | None) -> bool:
    """Whether this project folder built it with `trust_remote_code`. Another's consent does not count."""
    built_here = History(store).latest(trained.fingerprint)
    code = {name for name in base.manifest["files"] if name.endswith(".py")} - {"shared_llama.py"}
    if built_here and (code or (shard and "tokenizer_code" in shard["inputs"])):
        return True
    for recipe, (_, fingerprint) in recipe_models(store).items():  # Its code may lie in another repository.
        with suppress(UserError):
            if fingerprint == trained.fingerprint and ResolvedRecipe(store, recipe).model.trust_remote_code:
                return True
    return False
