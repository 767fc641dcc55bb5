"""Thumbnails in `inspect`, in Dagster's UI and in the report. Each picture has a colour of its own."""

import base64
import io
import re

import pytest
from PIL import Image

from lm_assets.defs.metadata import describe
from lm_assets_tests.images import vlms
from lm_assets_tests.report.pages import QUICK, content, report

pytestmark = pytest.mark.usefixtures("in_process")
COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250), (0, 0, 0)]
GREY = (128, 128, 128)


@pytest.fixture
def coloured(project):
    for number, colour in enumerate(COLOURS):
        project.write(f"data/{number}.png", vlms.encoded(Image.new("RGB", (400, 200), colour)))
    project.write("data/metadata.csv", "file_name,label\n0.png,red\n1.png,green\n2.png,blue\n3.png,black\n")
    project.write("test/grey.png", vlms.encoded(Image.new("RGB", (400, 200), GREY)))
    project.write("test/metadata.csv", "file_name,label\ngrey.png,grey\n")
    return project.recipe(evaluation=[{"source": "test", "metric": "exact_match"}], **QUICK)


def assert_shows(url, colour):
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert picture.size == (192, 96)
    assert picture.getpixel((90, 50)) == pytest.approx(colour, abs=4)


def test_inspect_names_each_picture_and_writes_their_thumbnails(coloured):
    said = coloured.command("inspect", "--limit", "2")
    assert re.search(r"(?s)\[image 2: 1.png, 400 x 200 pixels, \d+ tokens\].*⟦green", said)
    assert "<image>" not in said
    sheet = Image.open(re.search("Thumbnails of these images: (.*)", said)[1])
    assert [sheet.getpixel((x, 60)) for x in (100, 300)] == COLOURS[:2]


def test_the_ui_and_the_report_show_the_rows_pictures_and_no_result_holds_them(coloured, monkeypatch):
    model = coloured.build()
    for result in (model, coloured.build(asset="training_set")):
        (url,) = re.findall(
            r"\((data:image/png.*?)\)", describe(coloured.graph(), result, True)["sample"].value
        )
        assert_shows(url, COLOURS[0])
    assert "base64" not in (model.path / "README.md").read_text()

    coloured.build(asset="evaluation")
    shown = content(report(coloured, "default"))
    (scored,) = shown["evaluations"][0]["sheet"]["cards"]
    assert_shows(shown["thumbnails"][scored["images"][0]], GREY)
    for card in shown["suspects"]["cards"]:
        colour = COLOURS[["red", "green", "blue", "black"].index(card["references"][0]["text"])]
        assert_shows(shown["thumbnails"][card["images"][0]], colour)
    monkeypatch.setattr("lm_assets.reports.page.card_images.MOST_THUMBNAILS", 3)
    assert len(content(report(coloured, "default"))["thumbnails"]) == 3
