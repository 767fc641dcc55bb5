"""Follows `model.recipe` from one recipe to those that it starts from."""

from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.schema import Recipe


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
        try:
            if teacher := recipe.objective.teacher_recipe:
                lineage(project, teacher, waiting)
        except UserError as error:
            raise UserError(f"recipes/{name}.yaml: objective.teacher: {error}") from None
    return list(recipes.values())
