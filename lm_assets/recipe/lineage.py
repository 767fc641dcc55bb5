"""Follows `model.recipe` from one recipe to those that it starts from."""

from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe, sweep_won_by, variant_names
from lm_assets.recipe.schema import Model, Recipe
from lm_assets.recipe.schema.named_model import recipe_of
from lm_assets.recipe.sweeps import varied_keys

_NOT_HANDED_ON = ("quantize", "quantize_experts", "router_loss")
# What a recipe takes from the one that it starts from, before that one is trained.
_HANDED_ON = (
    *(f"model.{key}" for key in Model.keys() if key not in _NOT_HANDED_ON),  # noqa: SIM118
    *(f"data.{key}" for key in ("template", "template_variables", "template_date", "system", "format")),
)
_NAMING = ("data", "adapter.start_from", "objective.teacher", "objective.judge", "evaluation")


def named_recipe(project: Path, name: str) -> Recipe:
    """Loads a recipe. For a sweep's winner it loads the first variant, which is the same kind of model."""
    if not (sweep := sweep_won_by(project, name)):
        return load_recipe(project, name)
    swept, first = load_recipe(project, sweep).sweep, variant_names(project, sweep)[0]
    varied = varied_keys(swept, _HANDED_ON)
    if len({adapter is None for adapter in swept.get("adapter", ())}) > 1:
        varied.append("adapter")
    if varied:
        raise UserError(
            f"`{sweep}` varies `{varied[0]}`, so `{name}` could be more than one kind of model. Build the "
            f"sweep, and name the variant that wins, as in `{first}`."
        )
    return load_recipe(project, first)


def lineage(project: Path, name: str, students: tuple[str, ...] = ()) -> list[Recipe]:
    """The recipe, then the one whose result it starts from, and so on. `students` wait for it."""
    recipes = {name: named_recipe(project, name)}
    while parent := recipes[name].model.recipe:
        if parent in recipes:
            raise UserError(
                f"recipes/{name}.yaml: model.recipe: goes in a circle ({' > '.join([*recipes, parent])})."
            )
        try:
            recipes[parent] = named_recipe(project, parent)
        except UserError as error:
            raise UserError(f"recipes/{name}.yaml: model.recipe: {error}") from None
        name = parent
    for at, (name, recipe) in enumerate(recipes.items(), 1):
        waiting = (*students, *list(recipes)[:at])
        if name in students:
            raise UserError(f"goes in a circle ({' > '.join(waiting)}).")
        if (sweep := sweep_won_by(project, name)) and varied_keys(load_recipe(project, sweep).sweep, _NAMING):
            for variant in variant_names(project, sweep):  # Each may name other recipes.
                lineage(project, variant, waiting)
        models = {f"{key}.answered_by": source.answered_by for key, source in recipe.data.taught.items()}
        models["adapter.start_from"] = recipe.adapter.start_from if recipe.adapter else None
        models |= {f"evaluation.{place}.judge": entry.judge for place, entry in enumerate(recipe.evaluation)}
        models |= {"objective.teacher": recipe.objective.teacher, "objective.judge": recipe.objective.judge}
        for key, model in models.items():
            try:
                if teacher := recipe_of(model):
                    lineage(project, teacher, waiting)
            except UserError as error:
                raise UserError(f"recipes/{name}.yaml: {key}: {error}") from None
    return list(recipes.values())
