"""Which assets a recipe has, and which feed which. This needs no file but the recipes."""

from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.schema import Recipe

PARTITIONED = ("raw_corpus", "packed_shards")
TRAINED = ("lora_adapter", "trained_model")
ON_GPU = ("svd_checkpoint", *TRAINED)
EXPORTS = ("merged_model", "serving_adapter", "gguf_model", "hub_upload")


def lineage(project: Path, name: str) -> dict[str, Recipe]:
    """The recipe, then the one whose result it starts from, and so on."""
    recipes = {name: load_recipe(project, name)}
    while parent := recipes[name].model.recipe:
        if parent in recipes:
            raise UserError(
                f"recipes/{name}.yaml: model.recipe: goes in a circle ({' > '.join([*recipes, parent])})."
            )
        try:
            recipes[parent] = load_recipe(project, parent)
        except UserError as error:
            raise UserError(f"recipes/{name}.yaml: model.recipe: {error}") from None
        name = parent
    return recipes


def asset_inputs(recipes: list[Recipe]) -> dict[str, list[str]]:
    """For the first recipe of a lineage: each asset, with those of the same recipe that it is built from."""
    recipe = recipes[0]
    inputs = {
        "base_weights": [],
        "raw_corpus": [],
        "packed_shards": ["raw_corpus", "base_weights"],
        "training_set": ["packed_shards"],
    }
    trained_from = ["base_weights", "training_set"]
    if recipe.adapter and recipe.adapter.uses_svd and not recipe.adapter.eva.file:
        inputs["svd_checkpoint"] = trained_from
        trained_from = [*trained_from, "svd_checkpoint"]
    inputs[recipe.result_asset] = trained_from
    if recipe.evaluations:
        inputs["evaluation"] = [recipe.result_asset]
    passed = ["evaluation"] if recipe.has_thresholds else []
    if recipe.adapter or _shares_weights(recipes):
        inputs["merged_model"] = [recipe.result_asset, *passed]
    if _servable(recipe):
        inputs["serving_adapter"] = ["lora_adapter", *passed]
    plain = "merged_model" if "merged_model" in inputs else "trained_model"
    inputs["gguf_model"] = [plain, *passed]
    if recipe.hub:
        if (uploaded := recipe.hub.asset or plain) not in inputs:
            raise UserError(f"hub.asset: this recipe has no `{uploaded}`; use `{plain}`, or remove the key.")
        inputs["hub_upload"] = [uploaded, *(["evaluation"] if recipe.evaluation else [])]
    return inputs


def _servable(recipe: Recipe) -> bool:
    """Servers apply only low-rank updates to linear layers."""
    adapter, data = recipe.adapter, recipe.data
    formats = {(source.format or data.format or "").lower() for source in data.sources}
    adds_tokens = recipe.model.add_tokens or "chemlactica" in formats
    return bool(adapter and adapter.type != "dora" and not adapter.also_train and not adds_tokens)


def handed_on(recipes: list[Recipe]) -> str:
    """The asset of the second recipe that the first starts from."""
    child, parent = recipes[:2]
    return (
        "merged_model"
        if parent.adapter or (child.adapter and _shares_weights(recipes[1:]))
        else "trained_model"
    )


def _shares_weights(recipes: list[Recipe]) -> bool:
    origin = recipes[-1].model
    shared = origin.init == "random" and origin.config.get("model_type") == "shared_llama"
    return shared and not any(recipe.adapter for recipe in recipes)
