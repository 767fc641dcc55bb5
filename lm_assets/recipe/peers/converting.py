"""Tells whose config a file is, converts it, and checks the recipe with the loader."""

import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from lm_assets.errors import UserError
from lm_assets.recipe.files import read_foreign
from lm_assets.recipe.loader import load_recipe, validator
from lm_assets.recipe.peer_keys import Verdict
from lm_assets.recipe.peers import axolotl, llama_factory, writing
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion, Note
from lm_assets.recipe.rules import recipe as rules
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.spelling import KeyFault


class NotAConfig(UserError):
    """The file is no training config of either peer."""


class CannotConvert(UserError):
    def __init__(self, file: Path, notes: list[Note]) -> None:
        super().__init__(f"{file}: no recipe was written.\n" + "\n".join(writing.listed(notes)))
        self.notes = notes


def convert(file: Path, project: Path) -> Conversion:
    values, repeated = read_foreign(file, str(file))
    config = Key("", values)
    if config["base_model"].given:
        peer, read = "axolotl", axolotl.convert
    elif config["model_name_or_path"].given and config["dataset"].given:
        peer, read = "LLaMA-Factory", llama_factory.convert
    elif config["model"].given and config["train_dataset"].given:
        peer, read = "LLaMA-Factory", llama_factory.convert_v1
    else:
        raise NotAConfig(
            f"{file}: is not a training config of axolotl, which has `base_model`, "
            "or of LLaMA-Factory, which has `model_name_or_path` and `dataset`."
        )
    out = Conversion(peer, config, file, project)
    try:
        read(out)
    except KeyFault as fault:
        raise UserError(f"{file}: {fault}") from None
    out.account()
    if refused := [note for note in out.notes if note.verdict == Verdict.CANNOT]:
        raise CannotConvert(file, refused)
    out.notes += [Note(Verdict.NOT_NEEDED, key, "given twice, so only the last counts") for key in repeated]
    _drop_idle_keys(out)
    _check(out, file)
    return out


def _drop_idle_keys(out: Conversion) -> None:
    """The peers accept a key that has no effect, and the loader does not."""
    with suppress(ValidationError):  # The loader has better words for it.
        recipe = validator(Recipe).validate_python(writing.nested(out.values))
        for key, problem in dict(rules.unused(recipe, out.values.__contains__)).items():
            reason = f"`{key}` {problem.partition('. Set that')[0]}"
            out.notes += [Note(Verdict.NOT_NEEDED, origin, reason) for origin in out.origins[key]]
            del out.values[key]


def _check(out: Conversion, file: Path) -> None:
    def with_origin(fault: re.Match[str]) -> str:
        origins = [
            name
            for key, names in out.origins.items()
            if f"{fault[1]}.".startswith(f"{key}.")
            for name in names
        ]
        return f"{file}: {', '.join(origins) or 'a default'} gives {fault[1]}"

    with TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipes", "converted.yaml")).parent.mkdir()
        recipe.write_text(writing.recipe_text(out, file), encoding="utf-8")
        try:
            load_recipe(Path(folder), recipe.stem)
        except UserError as error:
            raise UserError(re.sub(r"recipes/converted\.yaml: ([\w.]+)", with_origin, str(error))) from None
