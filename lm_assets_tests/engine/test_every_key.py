"""Each recipe key changes some fingerprint, or is declared harmless and changes none."""

from dataclasses import fields, replace
from types import NoneType
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from lm_assets.assets.kinds import KINDS
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import replace_nodes, with_upstream
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.models.export import llama_cpp
from lm_assets.recipe import schema
from lm_assets.recipe.fingerprinting import HARMLESS, RELEASED_DEFAULTS
from lm_assets.recipe.schema import Recipe, Source
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.store.store import Store
from lm_assets_tests import tiny
from lm_assets_tests.images import vlms
from lm_assets_tests.project import ORDERS, Project

pytestmark = pytest.mark.filterwarnings("ignore")

# Values for the keys that name something. Any other key is given one by its type.
NAMED = {
    "model.name": "other_model",
    "model.tokenizer": "other_model",
    "model.recipe": "full",
    "model.config": {"hidden_size": 32},
    "data.template": "plain",
    "data.format": "madlad",
    "data.exclude": (Source("other.jsonl"),),
    "data.leave_out": ("row-" + "0" * 16,),
    "data.validation": 3,
    "data.max_length": 100,
    "model.router_loss": 0.5,
    "data.template_variables": {"enable_thinking": False},
    "adapter.start_from": {"recipe": "experts"},
    "adapter.eva.file": "other.jsonl",
    "evaluation.task": "piqa",
    "evaluation.judge": "other_model",
    "images.resolution": 16,
    "source.columns.image": "file_name",
    "output.schema": "other.json",
    "output.labels": ("other",),
    "objective.rewards": ("gsm8k",),
    "objective.teacher": "other_model",
    "train.precision": "bf16",
    "train.betas": (0.5, 0.5),
    "source.path": "other.jsonl",
    "source.dataset": "dataset",
    "source.format": "madlad",
    "source.encoding": "cp1252",
    "source.sheet": "B",
    "source.documents": True,
    "source.answered_by": "other_model",
    "source.answers.reward": "gsm8k",
    "objective.judge": "other_model",
}
for section in ("objective", "evaluation", "source.answers"):
    NAMED[f"{section}.environment"], NAMED[f"{section}.tools"] = "model/own.py:Other", ("model/own.py:other",)
    NAMED[f"{section}.sampler"] = {"url": "http://127.0.0.1:1/v1", "name": "other"}
# These choose among a Hub's files, whose content is in the fingerprint.
ON_THE_HUB = {"model.revision", "source.revision", "source.config", "source.split"}
# Each with a recipe that it leaves the same as `default`.
READ_BY_THE_LOADER = {
    "sweep": ("written-steps8", {"train.steps": [8, 9]}),
    "extends": ("written", "default"),
    "version": ("written", 1),
}
CIRCLES = {("model.recipe", "full"), ("adapter.start_from", "experts")}
SCORED = [
    {"source": "scored.jsonl", "metric": "exact_match"},
    {"task": "hellaswag"},
    {"metric": "judge", "judge": "model"},
]
PLAYED = {"environment": "model/own.py:Own"}
BASES = {
    "default": {
        "data": {"validation": 2},
        "evaluation": SCORED,
        "hub": {"repo": "us/it"},
        "train": {"validate_every": 2, "keep_best": True},
    },
    "experts": {
        "model": {"name": "experts", "quantize": "4bit"},
        "data": {"sources": [{"path": "data", "answered_by": "model"}]},
    },
    "agent": {
        "data": {"sources": [{"path": "data/a.jsonl", "answered_by": "model", "answers": PLAYED}]},
        "evaluation": [{"source": "scored.jsonl", "metric": "environment"} | PLAYED],
    },
    "playing": {"data": {"sources": ["data/a.jsonl"]}, "objective": {"type": "grpo"} | PLAYED},
    "labelled": {"output": {"labels": True}},
    "seeing": {"model": {"name": "seeing"}, "data": {"sources": ["pictures"]}, "images": {}},
    "full": {"adapter": None, "model": {"init": "random"}},
}


def keys(section, at=""):
    """A source's keys are taken once, under `data.sources`."""
    for key in section.keys():  # noqa: SIM118
        inner = section.subsection(key)
        if inner and (inner is not Source or key == "sources"):
            yield from keys(inner, "source." if inner is Source else f"{at}{key}.")
        else:
            yield at + key


def other(hint, value):
    options = [hint] if get_origin(hint) in (None, Literal, tuple) else get_args(hint)
    option = next(option for option in options if option is not NoneType)
    if get_origin(option) is Literal:
        return next((choice for choice in get_args(option) if choice != value), value)
    if get_origin(option) is tuple:
        return (*value, other(get_args(option)[0], None))
    if option is Source:
        return Source("other.jsonl")
    return not value if option is bool else (value or 0) + 2 if option in (int, float) else "other"


def changed(section, path, key):
    name, _, rest = path.partition(".")
    value = getattr(section, name)
    if not rest:
        if key == "evaluation.task" and section.judge:  # The rules refuse an entry that has both.
            return section
        return replace(section, **{name: NAMED.get(key) or other(get_type_hints(type(section))[name], value)})
    if isinstance(value, tuple):
        return replace(section, **{name: tuple(changed(item, rest, key) for item in value)})
    if value is None and name != "columns":
        return section
    return replace(section, **{name: changed(value or schema.Columns(), rest, key)})


def described(project, name, recipe=None):
    """All that goes into the fingerprint of each of its results."""
    store = Store(project.path)
    parents = [ResolvedRecipe(store, recipe.model.recipe).recipe] if recipe and recipe.model.recipe else []
    graph = Graph(ResolvedRecipe(store, name, recipe and [recipe, *parents]), KINDS)
    nodes = with_upstream(graph.node(asset) for asset in graph.layout if not graph.kinds[asset].partitioned)
    return [
        (node.asset, node.settings, replace_nodes(node.inputs, lambda need, _: need.asset)) for node in nodes
    ]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("keys"), "model")
    tiny.save(project.path / "model")
    tiny.save(project.path / "other_model", template="{{ messages }}")
    tiny.save(project.path / "experts", "mixtral")
    vlms.save(project.path / "seeing", "idefics3")
    project.write("pictures/a.png", vlms.encoded(vlms.picture(0)))
    project.write("pictures/metadata.csv", "file_name,label\na.png,cat\n")
    project.write("model/own.py", "")
    project.write("other.jsonl", ORDERS[5:9])
    project.write("other.json", '{"type": "object"}')
    project.write("scored.jsonl", ORDERS[12:15])
    project.write("dataset/train.jsonl", ORDERS[9:12])
    for name in ("a.jsonl", "b.txt", "c.xlsx", "d.py"):
        project.write(f"data/{name}", ORDERS[:5])
    for name, settings in BASES.items():
        project.recipe(name, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama_cpp, "find", lambda program: __file__)  # It is only hashed.
        yield project


@pytest.mark.parametrize("key", sorted({*keys(Recipe)} - ON_THE_HUB - READ_BY_THE_LOADER.keys()))
def test_key_is_in_a_fingerprint_or_is_declared_harmless(bases, key):
    path, moves = key.replace("source.", "data.sources.", key.startswith("source.")), False
    for name in (name for name in BASES if (key, name) not in CIRCLES):
        recipe = changed(bases.graph(name).recipe, path, key)
        moves = moves or described(bases, name, recipe) != described(bases, name)
    assert moves != (key in HARMLESS), "Put it in an asset's `settings`, or in HARMLESS with the reason."


@pytest.mark.parametrize("key", READ_BY_THE_LOADER)
def test_key_that_gives_others_their_values_is_itself_in_no_fingerprint(bases, key):
    name, value = READ_BY_THE_LOADER[key]
    bases.recipe("written", **BASES["default"] | {key: value})
    assert described(bases, name) == described(bases, "default")


def test_no_key_that_is_declared_has_gone():
    assert {*HARMLESS, *NAMED, *ON_THE_HUB} <= {*keys(Recipe), "data.sources"}


def test_every_key_has_a_released_default():
    """Without one, a manifest that leaves the key out would change its meaning along with the default."""
    every = {*schema.Section.__subclasses__(), *AgentKeys.__subclasses__()} - {AgentKeys}
    sections = [section for section in every if section.__module__.startswith(schema.__name__)]
    missing = {
        f"{section.__name__}.{entry.name}"
        for section in sections
        for entry in fields(section)
        if entry.name not in RELEASED_DEFAULTS.get(section.__name__, ())
        and section is not Recipe
        and not isinstance(entry.default, schema.Section)
    }
    assert missing == {"Data.sources", "Hub.repo"}  # They are required.
