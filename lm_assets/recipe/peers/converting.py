"""Tells whose config a file is, converts it, and checks the recipe with the loader."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from lm_assets.errors import UserError
from lm_assets.recipe.files import read_foreign
from lm_assets.recipe.loader import RecipeFaults, load_recipe, validator
from lm_assets.recipe.overrides import as_sections
from lm_assets.recipe.peer_keys import Support
from lm_assets.recipe.peers import axolotl, llama_factory, writing
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion, Note
from lm_assets.recipe.rules import data, model, objective, training
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.spelling import KeyFault, tidy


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
    if refused := [note for note in out.notes if note.support == Support.CANNOT]:
        raise CannotConvert(file, refused)
    out.notes += [Note(Support.NOT_NEEDED, key, "given twice, so only the last counts") for key in repeated]
    _drop_idle_keys(out)
    _check(out, file)
    return out


def _drop_idle_keys(out: Conversion) -> None:
    """Removes the keys that have no effect, which the peers accept and the loader refuses."""
    with suppress(ValidationError):  # `_check` reports it more clearly.
        recipe = validator(Recipe).validate_python(as_sections(out.values))
        needs = [need for rules in (model, data, objective, training) for need in rules.needs(recipe)]
        for key, met, requirement in needs:
            if key in out.values and not met:
                reason = f"`{key}` has no effect here: it needs {requirement}"
                out.notes += [Note(Support.NOT_NEEDED, origin, reason) for origin in out.origins[key]]
                del out.values[key]


def _check(out: Conversion, file: Path) -> None:
    """Loads the recipe, and blames each fault on the keys of the config that it comes from."""

    def blamed(key: str, problem: str) -> str:
        sections = [ours for ours in out.origins if f"{key}.".startswith(f"{ours}.")]
        origins = ", ".join(name for ours in sections for name in out.origins[ours])
        return f"{file}: {origins or 'a default'} gives {key}: {problem}."

    with TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipes", "converted.yaml")).parent.mkdir()
        recipe.write_text(writing.recipe_text(out, file), encoding="utf-8")
        try:
            tidy(Recipe, as_sections(out.values))
            load_recipe(Path(folder), recipe.stem)
        except (KeyFault, RecipeFaults) as error:
            raise UserError("\n".join(blamed(*fault) for fault in dict(error.faults).items())) from None
