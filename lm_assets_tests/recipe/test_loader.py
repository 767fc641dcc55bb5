import ast
import json
import re
import runpy
from dataclasses import replace

import jsonschema
import pytest
from ruamel.yaml import YAML

from lm_assets.cli.arguments import EXAMPLES
from lm_assets.errors import UserError
from lm_assets.migrations.recipe_keys import tell_once
from lm_assets.recipe.loader import (
    BUILT_IN_DEFAULT,
    PRESETS,
    json_schema,
    load_recipe,
    load_settings,
    validator,
)
from lm_assets_tests.project import ROOT

LEAST = "model: {name: m}\ndata: {sources: [a.jsonl]}\n"


def load(project, text):
    project.write("recipes/mine.yaml", text)
    return load_recipe(project.path, "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {learnig_rate: 1}", "train.learnig_rate: unknown key; did you mean `train.learning_rate`"),
        ("batch_size: 4", "did you mean `train.batch_size`"),
        ("adapter: {init: piza}", "adapter.init: .*did you mean `pissa`"),
        ("train: {steps: many}", "train.steps: should be a valid integer"),
        ("train: {steps: true}", "train.steps: expected a number"),
        ("train: {learning_rate: .nan}", "train.learning_rate: should be a finite"),
        ("train: {steps: 1, epochs: 1}", "keep one budget"),
        ("adapter: {init: loftq}", "set `model.quantize: 4bit`"),
        ("adapter: {niter: 2}", "adapter.niter: has no effect"),
        ("adapter: {type: adalora, init: eva}", "its own initialisation"),
        ("train: {optimizer: galore}", "GaLore is for full training"),
        ("extends: okapy", "did you mean `okapi`"),
        ("extends: mine", "goes in a circle"),
        ("train:\n\tsteps: 1", "line 4: not valid YAML"),
        ("version: 3", "version: should be 1 or 2"),
    ],
)
def test_fault_names_the_file_the_key_and_the_fix(project, text, message):
    with pytest.raises(UserError, match=rf"^recipes/mine\.yaml.*{message}"):
        load(project, LEAST + text)


def test_spellings_give_the_same_recipe(project):
    clean = load(
        project, LEAST + "train: {learning_rate: 0.0005, warmup: 0.1}\nadapter: {init: pissa, targets: [q]}"
    )
    typed = LEAST + "Train:\r\n  learning-rate: 5e-4\r\n  warmup: 10%\r\nadapter: {init: PiSSA, targets: q}"
    assert load(project, typed.encode("utf-8-sig")) == clean


def test_extends_merges_sections_and_replaces_the_budget(project):
    project.write("recipes/base.yaml", "extends: okapi\n" + LEAST + "train: {seed: 3}")
    recipe = load(project, "extends: base\ntrain: {steps: 5}")
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.seed, recipe.train.warmup) == (
        5,
        None,
        3,
        300,
    )
    assert (recipe.adapter, recipe.model.name, recipe.data.train_on) == (None, "m", "all")


def test_recipes_cannot_start_from_each_other(project):
    project.recipe("a", model={"name": None, "recipe": "b"}).recipe("b", model={"name": None, "recipe": "a"})
    with pytest.raises(UserError, match="a > b > a"):
        project.graph("a")


@pytest.mark.parametrize(
    "path",
    [*PRESETS.glob("*.yaml"), *EXAMPLES.glob("*.yaml"), BUILT_IN_DEFAULT],
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_editor_schema_accepts_what_we_ship(path):
    jsonschema.validate(YAML(typ="safe", pure=True).load(path), json.loads(json.dumps(json_schema())))


def test_editor_schema_refuses_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"train": {"step": 1}}, json_schema())


def test_loading_parses_no_source(project, monkeypatch):
    """Builds load in threads, where Python 3.11's parser fails now and then."""
    assert json_schema()["$defs"]["Train"]["properties"]["steps"]["description"]
    validator.cache_clear()
    project.write("lm_assets.yaml", "lease_seconds: 5")
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        assert load_settings(project.path).lease_seconds == 5
        assert load(project, LEAST).model.name == "m"


def test_the_key_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_key_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run scripts/write_key_reference.py."


@pytest.mark.parametrize(
    ("parent", "child", "message"),
    [
        ("train: {steps: many}", "", r"recipes/base\.yaml: train.steps: should be"),
        (
            "train: {processes: 4}",
            "train: {batch_size: 2}",
            r"recipes/mine\.yaml: train.processes \(from recipes/base",
        ),
        (
            "adapter: {init: eva}",
            "adapter: {type: adalora}",
            r"recipes/mine\.yaml: adapter.init \(from recipes/base",
        ),
        (
            "train: {batch_size: 2}",
            "train: {batch_size: null}",
            r"recipes/mine\.yaml: train.batch_size: should be",
        ),
        (
            "",
            "data: {sources: [{path: a, weight: 0}]}",
            r"recipes/mine\.yaml: data.sources.0.weight: should be",
        ),
    ],
)
def test_fault_of_a_recipe_that_extends_another_names_the_file_that_brings_it_in(
    project, parent, child, message
):
    project.write("recipes/base.yaml", LEAST + parent)
    with pytest.raises(UserError, match=f"^{message}"):
        load(project, f"extends: base\n{child}")


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_nested_aliases_are_refused_and_ordinary_ones_work(project, level):
    lines = [f"    a{n + 1}: &a{n + 1} " + level.format(", ".join([f"*a{n}"] * 10)) for n in range(10)]
    with pytest.raises(UserError, match="aliases expand to more than the limit"):
        load(project, "model:\n  config:\n    a0: &a0 {x: 1}\n" + "\n".join(lines))
    with pytest.raises(UserError, match="aliases expand"):
        load(project, "model: &m {config: {x: *m}}")
    recipe = load(project, "model: {name: m}\ndata: {sources: [a], validation: &held [b], exclude: *held}")
    assert recipe.data.exclude == recipe.data.validation


def test_the_version_changes_nothing(project):
    unversioned = load(project, LEAST)
    assert (unversioned.data.split_by, unversioned.adapter.train_end_of_turn) == ("prompt", "auto")
    for version in (1, 2):
        assert replace(load(project, LEAST + f"version: {version}"), version=2) == unversioned


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ("data: {sources: [a], Order: files}", "data.order is gone"),
        ("data: {sources: [a]}\ntrain: {older-gpus: fp32}", "train.older_gpus is gone"),
        ("data: {sources: [{path: a, documents: alone}]}", "data.sources.documents is now `true` or `false`"),
        ("data: {sources: [a]}\nsweep: {data.order: [files, tokens]}", "data.order is gone"),
    ],
)
def test_a_recipe_with_a_deleted_key_loads_and_is_told(project, capsys, written, told):
    tell_once.cache_clear()
    assert load(project, "model: {name: m}\n" + written) == load(
        project, "model: {name: m}\ndata: {sources: [a]}"
    )
    assert f"recipes/mine.yaml: {told}" in capsys.readouterr().err


def test_a_weight_past_its_limit_is_the_only_cause_named(project):
    with pytest.raises(UserError, match=r"^recipes/mine\.yaml: data\.sources\.0\.weight: [^\n]*1000[^\n]*$"):
        load(project, "model: {name: m}\ndata: {sources: [{path: a, weight: 1e9}]}")


ALIASES = ", ".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.config", f"{{a0: &a0 [x], {ALIASES}}}", "aliases expand to more than the limit"),
        ("model.config", "{x: &a [*a]}", "aliases expand to more than the limit"),
        ("model.config", "{[a]: b}", "a key must be a name"),
        ("model.config", "{{a: b}: c}", "a key must be a name"),
        ("model.config", "{a: " + "[" * 100 + "]" * 100 + "}", "nested more than 50 levels"),
        ("model.config", "[" * 3000, "not valid YAML"),
        ("model.config", "{a: !!bool maybe}", "does not suit its `!!` tag"),
        ("model.config", "{2020-01-01: a}", "key within a value is not text|should be a valid string"),
        ("model.config", f"{{a: 0x{'f' * 5000}}}", "too large a number"),
        ("train.steps", "9" * 400, "train.steps: is too large a number"),
        ("train.warmup", "-" + "9" * 400, "train.warmup: is too large a number"),
        ("train.steps", f"'{'9' * 5000}'", "train.steps: should be a finite number"),
        ("train.betas", f"[0.9, {'9' * 400}]", "train.betas.1: is too large a number"),
    ],
    ids=lambda text: text[:20],
)
def test_set_refuses_what_a_file_refuses(project, key, value, message):
    load(project, LEAST)
    said = project.command("plan", "mine", "--set", f"{key}={value}", status=1)
    assert said.startswith("--set: ")
    assert re.search(message, said)
    section, name = key.split(".")
    with pytest.raises(UserError, match=message):
        load(project, f"extends: default\n{section}: {{{name}: {value}}}")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("train:\n  steps:_5", 4),
        ("train:\n  steps:_5\n  seed: 1", 4),
        ("train:\n  seed: 1\n  steps:_5\n  warmup: 1", 5),
        ("train:_\n  steps: 5", 3),
        ("train:_{steps: 5}", 3),
        ("train: {seed: 1, steps:_5}", 3),
        ("train:\n__steps: 5", 4),
        ("adapter:\n  targets:\n    -_q_proj", 5),
        ("adapter:\n  start_from: _mine", 4),
        ("evaluation:\n  - metric:_f1", 4),
    ],
)
@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
def test_a_no_break_space_is_named_with_its_line(project, text, line, space):
    with pytest.raises(UserError, match=rf"^recipes/mine\.yaml: line {line}: has a .*no-break space"):
        load(project, LEAST + re.sub(r"(?<![a-z])_", space, text))


@pytest.mark.parametrize("form", ["{}", '"{}"', "|-\n    {}", "{}  # Voir, note:\u00a0x"])
def test_a_no_break_space_within_a_text_is_kept(project, form):
    text = "Note:\u00a0soyez bref, merci:\u00a0oui\u00a0!"
    recipe = load(project, f"model: {{name: m}}\ndata:\n  sources: [a]\n  system: {form.format(text)}")
    assert recipe.data.system == text
