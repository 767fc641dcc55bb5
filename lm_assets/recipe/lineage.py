"""Follows `model.recipe` from one recipe to those that it starts from."""

from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.named_model import recipe_of


def lineage(project: Path, name: str, students: tuple[str, ...] = ()) -> list[Recipe]:
    """The recipe, then the one whose result it starts from, and so on. `students` wait for it."""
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
    for at, (name, recipe) in enumerate(recipes.items(), 1):
        waiting = (*students, *list(recipes)[:at])
        if name in students:
            raise UserError(f"goes in a circle ({' > '.join(waiting)}).")
        models = {f"{key}.answered_by": source.answered_by for key, source in recipe.data.taught.items()}
        models["adapter.start_from"] = recipe.adapter.start_from if recipe.adapter else None
        models |= {f"evaluation.{place}.judge": entry.judge for place, entry in enumerate(recipe.evaluation)}
        for key, model in (models | {"objective.teacher": recipe.objective.teacher}).items():
            try:
                if teacher := recipe_of(model):
                    lineage(project, teacher, waiting)
            except UserError as error:
                raise UserError(f"recipes/{name}.yaml: {key}: {error}") from None
    return list(recipes.values())
