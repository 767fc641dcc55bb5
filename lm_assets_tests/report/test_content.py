"""What `lm-assets report` writes."""

import shlex
import webbrowser

import pytest
from bs4 import BeautifulSoup

from lm_assets.defs.metadata import describe
from lm_assets.reports.page.curves import curves
from lm_assets_tests.project import ORDERS
from lm_assets_tests.report.pages import MARKUP, QUICK, content, report

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]


def test_the_store_alone_gives_every_answer_and_no_text_becomes_markup(labelled):
    path = report(labelled, "brief", "default")
    assert path == labelled.path / "outputs/reports/brief+default.html"
    page = BeautifulSoup(path.read_bytes(), "lxml")
    assert [tag.name for tag in page.body.find_all()] == ["noscript", "script", "script"]
    said = content(path)
    sheet = said["evaluations"][0]["sheet"]
    assert [column["name"] for column in sheet["columns"]] == ["base", "brief", "default"]
    assert [card["question"][0]["text"] for card in sheet["cards"][: len(MARKUP)]] == MARKUP
    assert [[answer["label"] for answer in card["answers"]] for card in sheet["cards"]] == [
        [old["base"]["answer"], old["trained"]["answer"], new["trained"]["answer"]]
        for old, new in zip(*labelled.rows.values(), strict=True)
    ]
    assert "train.steps" in said["varied"]
    suspects = said["suspects"]["cards"]
    assert (len(suspects), suspects[0]["source"]) == (37, "data/<i>.jsonl")
    assert suspects[0]["answers"][0]["text"]


def test_an_unknown_model_and_a_path_that_is_no_report_are_refused(labelled):
    assert "no trained recipe" in labelled.command("report", "other", status=1)
    for path in ("outputs", "dagster.yaml"):
        assert "is no HTML file" in labelled.command("report", "--output", path, status=1)
    assert "cannot be written" in labelled.command("report", "--output", "dagster.yaml/a.html", status=1)
    assert report(labelled, "--output", "new/a.html") == labelled.path / "new/a.html"


def test_rows_that_moved_stay_side_by_side_and_an_edited_one_gets_its_own_card(project):
    for name, rows in (("old", ORDERS[:3]), ("new", [ORDERS[2], ORDERS[0], ORDERS[1] | {"completion": "x"}])):
        project.write("test.jsonl", rows)
        entry = {"source": "test.jsonl", "metric": "f1", "max_new_tokens": 2}
        project.recipe(name, **QUICK, evaluation=[entry], data={"limit": 24, "validation": 0})
        project.build(name, "evaluation")
    sheet = content(report(project, "old", "new"))["evaluations"][0]["sheet"]
    models = [at for at, column in enumerate(sheet["columns"]) if column["model"]]
    asked = [[bool(card["answers"][at]) for at in models] for card in sheet["cards"]]
    assert asked == [[True, True], [True, False], [True, True], [False, True]]


def test_each_asset_page_gives_a_command_that_opens_its_report(project, monkeypatch):
    project.recipe(**QUICK, data={"limit": 24, "validation": 4}, sweep={"train.seed": [0, 1]})
    opened = []
    monkeypatch.setattr(webbrowser, "open", lambda url: opened.append(url) or True)

    def follow(asset):
        _, folder, _, _, *arguments = shlex.split(
            describe(project.graph(), project.build(asset=asset), True)["report"]
        )
        assert folder == str(project.path)
        path = report(project, *arguments[1:])
        assert opened.pop() == path.as_uri()
        return content(path)

    model = follow("lora_adapter")
    assert [one["fingerprint"] for one in model["models"]] == [
        project.manifest("lora_adapter")["fingerprint"]
    ]
    assert not model["evaluations"]
    assert follow("evaluation")["evaluations"][0]["score"] == "loss"
    sweep = follow("sweep")
    assert (
        sweep["focus"]
        == sweep["models"][0]["name"]
        == project.manifest("sweep")["metrics"]["winner"]["recipe"]
    )
    assert not list(project.path.glob(".lm_assets/**/*.html"))
    project.recipe(**QUICK, data={"limit": 24, "validation": 4}, sweep={"train.seed": [0, 1, 2]})
    assert "has changed since its winner" in content(report(project, "default"))["notes"][0]


def test_a_long_curve_is_thinned_to_means():
    points = curves({"train": [float(step) for step in range(1, 1201)], "validation": []})["training loss"]
    assert (len(points), points[0], points[-1]) == (400, (3, 2.0), (1200, 1199.0))
