"""The validation split."""

import csv
import io

import numpy as np
import pytest

from lm_assets.data.dataset import split
from lm_assets.errors import UserError
from lm_assets_tests.project import ORDERS

ROWS = [{"prompt": f"Name item\n{n // 2}.", "completion": f"It is {n}."} for n in range(120)]


def held_out(project, **data):
    found = project.recipe(data={"validation": 0.25} | data).examples()
    digest = project.manifest("training_set")["metrics"]["validation_digest"]
    return [e["row"] for e in found if e["split"] == "validation"], digest


@pytest.mark.parametrize("validation", [0.25, 10])
def test_editing_answers_moves_no_row_and_a_prompts_rows_stay_together(project, validation):
    project.write("data/a.jsonl", ROWS)
    rows, digest = held_out(project, validation=validation)
    assert len(rows) == 10 if validation == 10 else 15 < len(rows) < 45
    assert rows[1::2] == [row + 1 for row in rows[::2]]
    project.write("data/a.jsonl", [row | {"completion": row["completion"].upper()} for row in ROWS])
    after, other = held_out(project, validation=validation)
    assert after == rows
    assert other != digest
    project.write(
        "data/a.jsonl", [row if n in rows else row | {"completion": "?"} for n, row in enumerate(ROWS, 1)]
    )
    assert held_out(project, validation=validation) == (rows, digest)


def test_neither_the_file_nor_the_tokenizer_moves_a_row(project):
    project.write("data/a.jsonl", ROWS)
    expected = held_out(project)
    assert held_out(project, template="chatml", bos="always", system="Be brief.") == expected
    turns = [
        [{"content": r["prompt"], "id": n, "role": "user"}, {"content": r["completion"], "role": "assistant"}]
        for n, r in enumerate(ROWS)
    ]
    project.write("data/a.jsonl", [{"origin": "x", "messages": own} for own in turns])
    assert held_out(project) == expected
    (project.path / "data/a.jsonl").unlink()
    csv.writer(table := io.StringIO()).writerows(
        [["completion", "prompt"], *([r["completion"], r["prompt"].replace("\n", "\r\n")] for r in ROWS)]
    )
    project.write("data/a.csv", table.getvalue())
    assert held_out(project) == expected


def test_a_conversation_goes_with_the_one_that_it_continues(project):
    def turns(row):
        return [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]

    project.write(
        "data/a.jsonl", [{"messages": turns(r) + turns(ORDERS[n]) * (n % 2)} for n, r in enumerate(ROWS)]
    )
    rows, _ = held_out(project)
    assert rows
    assert rows[1::2] == [row + 1 for row in rows[::2]]


def test_only_the_default_share_is_capped(project):
    project.write("data/a.jsonl", [{"text": f"line {n}"} for n in range(6000)])
    project.write("recipes/default.yaml", f"model: {{name: {project.model}}}\ndata: {{sources: [data]}}")
    capped = {e["row"] for e in project.examples() if e["split"] == "validation"}
    whole, _ = held_out(project, validation=0.05)
    assert len(capped) == 200
    assert 250 < len(whole) < 350
    assert capped < set(whole)
    assert set(held_out(project, validation="auto")[0]) == capped


def test_a_count_takes_whole_prompts():
    def chosen(prompts, count):
        hashes = np.array(prompts, np.uint64)
        return hashes[split.by_prompt(hashes, np.ones(len(prompts), bool), None, count)].tolist()

    assert chosen([1, 1, 1, 1, 2, 2, 3, 3, 4], 3) == [2, 2, 4]
    assert chosen([1, 1, 1, 2, 2], 1) == [2, 2]
    with pytest.raises(UserError, match=r"all rows have one prompt.*split_by: row"):
        chosen([1, 1, 1], 1)
