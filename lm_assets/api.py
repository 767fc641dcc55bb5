"""For notebooks and other Dagster projects. These four functions and `Result` are the Python surface.

A fault that the user can mend is raised as `lm_assets.errors.UserError`.
"""

from pathlib import Path
from typing import Any

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.builder import Builder
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model, find_result
from lm_assets.store.result import Result

__all__ = ["Result", "build", "definitions", "load", "load_model"]


def build(asset: str | None = None, recipe: str = "default", project: str | Path = ".") -> Result:
    """Builds what is missing or outdated upstream, then the asset. The default is the trained one."""
    graph = open_graph(open_project(project), recipe)
    return Builder(graph.store, print).result(graph.node(asset or graph.recipe.result_asset))


def load(asset: str, recipe: str = "default", project: str | Path = ".") -> Result:
    """The current output, with its `path`, `fingerprint`, `metrics` and `manifest`. Nothing is built.

    Here and in `load_model`, `recipe` may also be a tag, or the start of a model's fingerprint.
    """
    return find_result(open_project(project), recipe, asset)


def load_model(recipe: str = "default", project: str | Path = ".") -> tuple[Any, Any]:
    """The recipe's current trained model and its tokenizer. An adapter comes as a PeftModel."""
    from lm_assets.registry.loading import load_trained

    store = open_project(project)
    return load_trained(store, find_model(store, recipe))


def definitions(project: str | Path = ".") -> Any:
    """The project's assets, checks and sensors, for `dagster.Definitions.merge`. They choose no executor."""
    from lm_assets.defs.project import recipe_definitions

    return recipe_definitions(Path(project).resolve())
