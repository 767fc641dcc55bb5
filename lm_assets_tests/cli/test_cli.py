import io
import json
from contextlib import redirect_stdout

import pytest

from lm_assets.cli.arguments import EXAMPLES
from lm_assets.cli.init import SCAFFOLD
from lm_assets.cli.main import main
from lm_assets.recipe.loader import load_recipe
from lm_assets_tests.project import ORDERS, ROOT


@pytest.fixture
def cli(project, monkeypatch, capsys):
    monkeypatch.chdir(project.path)

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(arguments)) == status
        return capsys.readouterr()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("example", [path.stem for path in EXAMPLES.glob("*.yaml")])
def test_init_makes_a_project_that_plans(cli, project, example):
    advice = cli("init", "--example", example).out
    entries = json.loads(cli("plan", "default", "--json").out)
    assert {entry["action"] for entry in entries} == {"build"}
    assert all(entry.keys() == {"asset", "partition", "action", "reason"} for entry in entries)
    assert f"--select {entries[-1]['asset']}" in advice
    recipe = load_recipe(project.path, "default")
    assert example in (recipe.extends, recipe.objective.type) or recipe.output or recipe.objective.has_tools


def test_init_overwrites_nothing(cli, project):
    project.recipe()
    before = (project.path / "recipes/default.yaml").read_text()
    assert "--select okapi/trained_model" in cli("init", "--example", "okapi").out
    cli("init")
    assert (project.path / "recipes/default.yaml").read_text() == before


@pytest.mark.parametrize("name", ["dagster.yaml", "workspace.yaml"])
def test_new_projects_get_the_settings_of_this_one(name):
    assert (SCAFFOLD / name).read_text() == (ROOT / name).read_text()


def test_inspect(cli, project, monkeypatch):
    project.write("data/a.jsonl", [{"prompt": "\x1b[2J", "completion": "fine"}, ORDERS[0], ORDERS[0]])
    project.recipe(data={"deduplicate": "exact"})
    lines = [json.loads(line) for line in cli("inspect", "default", "--json").out.splitlines()]
    assert [(line["source"], line["row"], line["split"]) for line in lines] == [
        ("data/a.jsonl", row, "train") for row in (1, 2)
    ]
    assert set(lines[0]) == {"source", "row", "split", "input_ids", "loss_mask"}
    assert "data/a.jsonl, row 3: repeats another record" in cli("inspect", "--removed").out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "User:\n\\x1b[2J\n\nAssistant:\n\x1b[1;32mfine</s>\x1b[0m" in cli("inspect").out
    assert not (project.path / "outputs/default/base_weights").exists()


def test_errors_go_to_standard_error(cli):
    output = cli("plan", "defualt", status=1)
    assert output.out == ""
    assert "did you mean `default`" in output.err


def test_inspect_escapes_what_the_terminal_cannot_show(project, monkeypatch):
    project.write("data/a.jsonl", [{"prompt": "Drink?", "completion": "café"}])
    project.recipe(data={"validation": 0})
    monkeypatch.chdir(project.path)
    with redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "ascii")):
        assert main(["inspect"]) == 0
        assert b"caf\\xe9" in written.getvalue()


def test_a_file_without_records_is_pointed_out(cli, project):
    project.write("data/a.jsonl", ORDERS[:20])
    project.write("data/failed export.jsonl", "")
    project.recipe()
    assert "data/failed export.jsonl holds no records" in cli("inspect").err
