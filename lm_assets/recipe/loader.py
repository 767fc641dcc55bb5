"""Finds a project's recipes, follows `extends`, and validates the result."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lm_assets.errors import UserError
from lm_assets.recipe import overrides, settings, sweeps
from lm_assets.recipe.accelerate_config import read_accelerate_config
from lm_assets.recipe.files import current_keys, read_file
from lm_assets.recipe.rules import recipe as rules
from lm_assets.recipe.schema import Objective, Recipe, Section
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.recipe.schema.objective import TYPES
from lm_assets.recipe.spelling import KeyFault, did_you_mean
from lm_assets.recipe.tuned_defaults import is_tuned, tuned_defaults

PRESETS = Path(__file__).parent / "presets"
BUILT_IN_DEFAULT = Path(__file__).parent / "default.yaml"

# Setting a key on the left discards what was inherited for those on the right.
_SUPERSEDES = {
    "train.steps": ("epochs", "tokens"),
    "train.epochs": ("steps", "tokens"),
    "train.tokens": ("steps", "epochs"),
    "output.labels": ("schema", "tool_calls"),
    "output.schema": ("labels",),
    "model.name": ("recipe", "revision"),
    "model.recipe": ("name", "revision", "tokenizer", "init", "config", "trust_remote_code"),
}

Layer = tuple[str, dict[str, Any]]


class RecipeFaults(UserError):
    """A recipe's values that are wrong, or that cannot be combined."""

    def __init__(self, message: str, faults: dict[str, str]) -> None:
        super().__init__(message)
        self.faults = faults
        """Each dotted key, with what is wrong with it."""


def recipe_files(project: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in sorted((project / "recipes").glob("[!.]*")):
        if path.suffix.lower() in (".yaml", ".yml"):
            files.setdefault(path.stem, []).append(path)
    return {"default": [BUILT_IN_DEFAULT]} | files


def valid_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_]+([.-][A-Za-z0-9_]+)*", name) is not None


def recipe_names(project: Path) -> dict[str, str | None]:
    """Each recipe, and each variant with the recipe whose sweep it belongs to. A file keeps its name."""
    files = recipe_files(project)
    names: dict[str, str | None] = dict.fromkeys(files)
    for name in files:
        with suppress(UserError):  # Loading that recipe says what is wrong.
            names |= {variant: name for variant in _variants(name, files) if variant not in names}
    return names


def all_recipes(project: Path) -> list[str]:
    """The names of `recipe_names`, and those of the variants that `--set` has made."""
    return list(recipe_names(project) | overrides.saved_overrides(project))


def is_built_in(project: Path, name: str) -> bool:
    """Whether the name is `default`, and the project has no file for that."""
    return recipe_files(project).get(name) == [BUILT_IN_DEFAULT]


def variant_names(project: Path, name: str) -> list[str]:
    return [variant for variant, sweep in recipe_names(project).items() if sweep == name]


def drops_losers(project: Path, name: str) -> bool:
    """Whether a sweep's file asks for `halving`, even if the file has a fault."""
    path = recipe_files(project)[name][0]
    return read_file(path, f"recipes/{path.name}").get("halving") is not None


def sweep_won_by(project: Path, name: str) -> str | None:
    """The sweep whose winner this name stands for. A recipe or a variant keeps its name."""
    if (sweep := name.removesuffix(sweeps.WINNER)) == name:
        return None
    names = recipe_names(project)
    taken = name in names or overrides.find_overrides(project, name)
    return sweep if sweep in names.values() and not taken else None


def swept_values(project: Path, name: str) -> dict[str, dict[str, Any]]:
    """Each variant of a file's sweep, with its value of each swept key."""
    files = recipe_files(project)
    if name not in files:
        return {}
    variants, keys = _variants(name, files), _layers(name, files)[0][1].get("sweep", {})
    return {
        variant: dict(zip(keys, map(sweeps.value_at, variants[variant], keys), strict=True))
        for variant in variants
    }


def load_recipe(project: Path, name: str) -> Recipe:
    layers, checked, sweep = _all_layers(project, name)
    layers = [(label, _with_tags(project, values)) for label, values in layers]
    layers += _accelerate_layer(project, layers)
    recipe, faults = _validated(layers, sweep)
    if recipe:
        unused = rules.unused(recipe, lambda key: any(_sets(values, key) for values in checked))
        faults = dict(unused) | faults
    if faults or not recipe:
        raise RecipeFaults("\n".join(_blamed(layers, *fault) for fault in faults.items()), faults)
    return recipe


def _accelerate_layer(project: Path, layers: list[Layer]) -> list[Layer]:
    """What the project's `accelerate config` file sets. It lies beneath all of a recipe's own layers."""
    if not (name := load_settings(project).accelerate):
        return []
    train = read_accelerate_config(project, name).train
    together = _flattened([*layers, (name, {"train": train})])["train"]
    if isinstance(together, dict) and together.get("processes", 1) == 1:  # There is nothing to shard over.
        train.pop("sharding", None)
    return [(name, {"train": train})]


def _with_tags(project: Path, value: Any, key: str = "") -> Any:
    """Where `recipe` names a tag that this folder knows and no recipe, the tag is named as any model is."""
    if isinstance(value, list):
        return [_with_tags(project, item) for item in value]
    if not isinstance(value, dict):
        return value
    name = value.get("recipe")
    if (
        isinstance(name, str)
        and (project / "outputs/tags" / name).exists()
        and name not in all_recipes(project)
    ):
        return value | {"recipe": None, "name": name} if key == "model" else name
    return {
        inner: item if inner == "sweep" else _with_tags(project, item, inner) for inner, item in value.items()
    }


def written_values(project: Path, name: str) -> dict[str, Any]:
    """What a recipe's files say, without any default."""
    return _flattened(_all_layers(project, name)[0])


def leaves_to_default(project: Path, name: str, key: str) -> bool:
    return not _sets(written_values(project, name), key)


def _all_layers(project: Path, name: str) -> tuple[list[Layer], list[dict[str, Any]], dict[str, Any]]:
    """Its layers, the nearest first; those whose keys must take effect; and the one with its sweep."""
    files = recipe_files(project)
    names = {name: None} if name in files else recipe_names(project)
    overridden = None if name in names else overrides.find_overrides(project, name)
    file = overridden.recipe if overridden else names.get(name) or name
    if file not in files:
        raise UserError(
            f"There is no recipes/{file}.yaml{did_you_mean(file, names) or '.'} "
            f"The recipes are {', '.join(files)}."
        )
    if not valid_name(file):
        raise UserError(f"recipes/{files[file][0].name}: rename it, using only letters, digits, _ and -.")
    layers, variants = _layers(file, files), _variants(file, files)
    if taken := variants.keys() & files.keys():
        raise UserError(
            f"{layers[0][0]}: sweep: a variant has the name of recipes/{min(taken)}.yaml; rename one."
        )
    label, written = layers[0]
    swept = variants.get(name) or [
        sweeps.nested(key, values[0])
        for key, values in written.get("sweep", {}).items()
        if not _sets(written, key)
    ]
    # A sweep's file may set a key that only some of its variants use.
    checked = swept if name in variants else [written]
    layers = [*((f"{label}: sweep", values) for values in reversed(swept)), *layers]
    if overridden:
        checked = [overrides.as_sections(current_keys(overridden.values, f"the variant `{name}`"))]
        layers.insert(0, (overrides.FLAG, checked[0]))
    return layers, checked, written if name == file else {}


def _validated(layers: list[Layer], file: dict[str, Any]) -> tuple[Recipe | None, dict[str, str]]:
    """The recipe, unless a value has the wrong type, and each key's fault. A sweep is never inherited."""
    values = _flattened(layers)
    if isinstance(train := values.get("train"), dict) and train.get("schedule") == "wsd":
        values |= {"train": {"warmup": 10} | train}  # A share of the run would differ in a longer one.
    values = {
        "model": {},
        "data": {},
        **values,
        "sweep": file.get("sweep", {}),
        "halving": file.get("halving"),
    }
    try:
        recipe = validator(Recipe).validate_python(values)
    except ValidationError as error:
        faults = dict(_fault(detail) for detail in reversed(error.errors()))
        # A list is also said to be wrong, or too short, for an entry that is.
        causes = {key for key in faults if not any(other.startswith(f"{key}.") for other in faults)}
        return None, {key: problem for key, problem in faults.items() if key in causes}
    completed = merged(tuned_defaults(recipe) if is_tuned(recipe) else {}, values)
    if recipe.output and recipe.evaluation:
        usual = {"metric": recipe.output.metric}
        completed["evaluation"] = [
            entry if entry.get("task") else usual | entry for entry in values["evaluation"]
        ]
    if completed != values:
        recipe = validator(Recipe).validate_python(completed)
    recipe = with_dependent_defaults(recipe)
    return recipe, dict(rules.impossible(recipe))


def _flattened(layers: list[Layer]) -> dict[str, Any]:
    return reduce(merged, (values for _, values in reversed(layers)), {})


def _blamed(layers: list[Layer], key: str, problem: str) -> str:
    """Names the file that brings the fault in. An inherited value may be sound until that file meets it."""
    setters = [at for at, (_, values) in enumerate(layers) if _sets(values, key)]
    at = 0
    while setters and at < setters[0] and _validated(layers[at + 1 :], {})[1].get(key) == problem:
        at += 1
    inherited = setters and at < setters[0] and not _sets(layers[at][1], key, even_to_nothing=True)
    return f"{layers[at][0]}: {key}{f' (from {layers[setters[0]][0]})' if inherited else ''}: {problem}."


def load_settings(project: Path) -> settings.Settings:
    if not (path := project / settings.FILE).exists():
        return settings.Settings()
    loaded = validated(settings.Settings, read_file(path, settings.FILE, settings.Settings), settings.FILE)
    if loaded.store and "://" not in loaded.store:
        raise UserError(f"{settings.FILE}: store: write it as s3://BUCKET/FOLDER, or remove the key.")
    if loaded.ray and not loaded.store:
        raise UserError(f"{settings.FILE}: ray: the nodes share results through object storage; set `store`.")
    return loaded


def json_schema() -> dict[str, Any]:
    """The schema for editors. Nothing is required there, since any key may come from `extends`."""
    # Only this reads the keys' docstrings. That parses our source, which is slow and, in Python 3.11, fails
    # now and then if two threads do it.
    Section.__pydantic_config__["use_attribute_docstrings"] = True
    try:
        schema, inherited = (TypeAdapter(section).json_schema() for section in (Recipe, AgentKeys))
    finally:
        Section.__pydantic_config__["use_attribute_docstrings"] = False
    source = schema["$defs"].pop("Source")
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        # pydantic does not read the docstrings of a base class.
        if section["properties"].keys() >= inherited["properties"].keys():
            section["properties"] |= inherited["properties"]
    schema["properties"]["halving"]["anyOf"].append({"type": "boolean"})
    schema["$defs"]["Source"] = {"anyOf": [{"type": "string"}, source]}
    return schema


def validated(section: type[Section], values: dict[str, Any], label: str) -> Any:
    try:
        return validator(section).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        raise UserError(f"{label}: {': '.join(_fault(error.errors()[0]))}.") from None


@cache
def validator(section: type[Section]) -> TypeAdapter[Any]:
    return TypeAdapter(section)


def with_dependent_defaults(recipe: Recipe) -> Recipe:
    """Spells out the defaults that depend on other keys, so that saying them changes no fingerprint."""
    train, adapter = recipe.train, recipe.adapter
    objective, data = _objective(recipe.objective), recipe.data
    if train.learning_rate is None:
        is_chosen = is_tuned(recipe) or (adapter and objective.has_tools)
        train = replace(train, learning_rate="auto" if is_chosen else objective.usual_rate(bool(adapter)))
    if objective.rows != "answers":  # These may be inherited from a supervised recipe.
        data = replace(data, train_on="assistant")
    if adapter and objective.type != "sft":
        masked = adapter.eva.label_mask and not objective.samples
        adapter = replace(adapter, dropout=0.0, eva=replace(adapter.eva, label_mask=masked))
    if not (train.steps or train.epochs or train.tokens):
        train = replace(train, epochs=1.0)
    if adapter:
        # With another initialisation, an inherited `precondition` lies idle.
        precondition = adapter.eva.precondition and adapter.initialisation == "eva"
        eva = replace(adapter.eva, redistribute=adapter.redistributes, precondition=precondition)
        adapter = replace(adapter, init=adapter.initialisation, eva=eva)  # type: ignore[arg-type]
    return replace(recipe, train=train, adapter=adapter, objective=objective, data=data)


def _objective(objective: Objective) -> Objective:
    """With its type's defaults, and without what it inherits for other types."""
    kind, beta = objective.type, TYPES[objective.type].beta
    beta = beta if beta is None or objective.beta is None else objective.beta
    gamma = round(0.55 * (beta or 0), 12) if objective.gamma is None else objective.gamma
    if kind != "kto":
        objective = replace(objective, desirable_weight=1.0, undesirable_weight=1.0)
    objective = replace(objective, **{key: getattr(Objective, key) for key in objective.idle_keys()})
    if objective.reward_weights == (1,) * len(objective.rewards):
        objective = replace(objective, reward_weights=())
    return replace(objective, beta=beta, gamma=gamma if kind == "simpo" else None)


def _variants(name: str, files: dict[str, list[Path]]) -> dict[str, list[dict[str, Any]]]:
    label = f"recipes/{files[name][0].name}"
    try:
        return sweeps.variants(name, read_file(files[name][0], label).get("sweep", {}))
    except KeyFault as fault:
        raise UserError(f"{label}: {fault}.") from None


def _layers(name: str, files: dict[str, list[Path]]) -> list[Layer]:
    """The recipe's file first, then each one that it extends."""
    presets = {path.stem: [path] for path in PRESETS.glob("*.yaml")}
    layers: list[Layer] = []
    paths = files[name]
    while True:
        path = paths[0]
        label = f"recipes/{path.name}"
        if path.parent == PRESETS or path == BUILT_IN_DEFAULT:
            label = f"the built-in `{path.stem}`"
        if len(paths) > 1:
            raise UserError(f"{label} and recipes/{paths[1].name} have the same name; rename one.")
        if label in (seen := [earlier for earlier, _ in layers]):
            raise UserError(f"{seen[-1]}: extends: goes in a circle ({' > '.join([*seen, label])}).")
        layers.append((label, read_file(path, label)))
        parent = layers[-1][1].get("extends")
        if parent is None:
            return layers
        parent = re.sub(r"^recipes/|\.ya?ml$", "", str(parent).strip())
        # A preset keeps its name, so that recipes/eva.yaml can extend `eva` and changes no other recipe.
        if not (paths := presets.get(parent.lower()) or files.get(parent, [])):
            raise UserError(
                f"{label}: extends: there is no preset or recipe `{parent}`"
                f"{did_you_mean(parent, [*presets, *files]) or '.'} "
                f"The presets are {', '.join(sorted(presets))}."
            )


def merged(inherited: dict[str, Any], overriding: dict[str, Any], at: str = "") -> dict[str, Any]:
    """Sections are merged key by key, and any other value is replaced."""
    dropped = {
        old for key in overriding if overriding[key] is not None for old in _SUPERSEDES.get(at + key, ())
    }
    values = {key: value for key, value in inherited.items() if key not in dropped}
    for key, value in overriding.items():
        both_sections = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = merged(values[key], value, f"{at}{key}.") if both_sections else value
    return values


def _sets(values: Any, key: str, even_to_nothing: bool = False) -> bool:
    for part in key.split("."):
        if isinstance(values, list) and part.isdigit() and int(part) < len(values):
            values = values[int(part)]
        elif isinstance(values, dict) and part in values:
            values = values[part]
        else:
            return False
    return even_to_nothing or (values is not None and values != {})


def _fault(detail: Any) -> tuple[str, str]:
    # A location also names the member of a union that was tried, which is no key.
    key = ".".join(
        str(part)
        for part in detail["loc"]
        if str(part).isdigit() or (part.isidentifier() and part not in ("int", "float"))
    )
    if detail["type"] == "missing":
        return key, "is required"
    if detail["type"] == "too_short":
        return key, "has too few entries"
    return key, f"{detail['msg'].replace('Input should', 'should')}, not {detail['input']!r}"
