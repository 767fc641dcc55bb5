"""`init --example receipts`."""

import csv
from collections import Counter

import pytest

from lm_assets.recipe.loader import load_recipe


@pytest.mark.slow
def test_its_pictures_all_differ_and_only_they_tell_the_labels_apart(project):
    assert "Wrote 96 pictures in" in project.command("init", "--example", "receipts")
    data, pictures = load_recipe(project.path, "default").data, set()
    for source, each in ((data.sources[0], 24), (data.validation[0], 10)):
        rows = list(csv.DictReader((table := project.path / source.path).read_text().splitlines()))
        assert list(Counter((row["prompt"], row["label"]) for row in rows).values()) == [each] * 4
        pictures |= {(table.parent / row["file_name"]).read_bytes() for row in rows}
    assert len(pictures) == 136
