"""`lm-assets predict`, against plain transformers and peft."""

import datetime
import errno
import json
import shutil
import subprocess
from copy import copy

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.serving import prediction_file, prediction_output
from lm_assets_tests.project import BIN, json_lines
from lm_assets_tests.serving.lessons import CALL, GREETING, LESSONS, plainly, user

pytestmark = pytest.mark.filterwarnings("ignore")

ANSWER = [{"role": "assistant", "content": "No"}]
ROWS = [{"id": n, "prompt": f"Order {n}" * (1 + n % 3)} for n in range(12)]


@pytest.fixture
def predict(trained, tmp_path):
    def run(name, content=None, *options, ref="rough", output="out.jsonl", status=0):
        if content is not None:
            trained.write(tmp_path / name, content)
        files = [str(tmp_path / name), "--output", str(tmp_path / output)]
        run.said = trained.command("predict", ref, *files, "--max-tokens", "6", *options, status=status)
        return run.said if status else json_lines(tmp_path / output)

    return run


def test_every_shape_of_row_is_asked_without_its_answer_and_keeps_its_fields(predict, trained):
    rows = [
        {"prompt": "Hi", "id": 7, "more": {"a": [1, None]}},
        {"question": "Hi", "answer": "No", "weight": 0},
        {"instruction": "Hi", "input": "", "output": ""},
        {"text": "Hi"},
        {"ticket": "Hi", "team": "post"},
        {"messages": user("Hi")},
        {"messages": user("Hi") + ANSWER, "label": False},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "No"}]},
        {"prompt": "Hi", "chosen": "No", "rejected": "Yes"},
        {"chosen": user("Hi") + ANSWER, "rejected": user("Hi") + ANSWER},
        {"prompt": "Hi", "prediction": "old"},
    ]
    assert predict("in.jsonl", rows) == [
        row | {"prediction": plainly(trained, user("Hi"), 6)} for row in rows
    ]


@pytest.mark.parametrize(
    "name, content, options, field",
    [
        ("in.csv", "\ufeffOpen tickets\r\n\r\nticket;id\r\nHé;1\r\n;\r\nA, b;2\r\n", [], "ticket"),
        (
            "in.tsv",
            "ask\nHé\nA, b\n".encode("cp1252"),
            ["--columns", "prompt=ask", "--encoding", "cp1252"],
            "ask",
        ),
        ("in.txt", "Hé\nA, b\n\n", [], "text"),
        ("in.json", json.dumps(["Hé", "A, b"], indent=1), [], "text"),
    ],
)
def test_files_of_other_types(predict, trained, name, content, options, field):
    found = [
        (row[field], row["prediction"]) for row in predict(name, content, *options, "--system", "Be kind")
    ]
    system = [{"role": "system", "content": "Be kind"}]
    assert found == [(text, plainly(trained, system + user(text), 6)) for text in ("Hé", "A, b")]


def test_values_that_json_lacks_are_written_as_json(predict, tmp_path):
    row = {"prompt": "a\u2028b", "day": datetime.date(2025, 1, 2), "score": float("nan")}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    (found,) = predict("in.parquet")
    assert (found["prompt"], found["day"], found["score"]) == ("a\u2028b", "2025-01-02", None)


def test_reasoning_and_calls_have_fields_of_their_own(predict):
    rows = [*LESSONS[:2], LESSONS[2] | {"messages": LESSONS[2]["messages"][:2]}]
    assert predict("in.jsonl", rows, "--max-tokens", "99", ref="default") == [
        rows[0] | {"prediction": GREETING},
        rows[1] | {"prediction": "Four", "prediction_reasoning": "Add them."},
        rows[2] | {"prediction": "", "prediction_tool_calls": [CALL["function"]]},
    ]


def test_a_stopped_run_resumes_and_takes_no_answer_of_another(predict, trained, tmp_path, monkeypatch):
    def add_then_stop(cache, batch, add=PredictionCache.add):
        add(cache, batch)
        if len(cache.known) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(prediction_file, "_SAVE_SECONDS", -1)
        patch.setattr(PredictionCache, "add", add_then_stop)
        predict("in.jsonl", ROWS, status=130)
    assert not (tmp_path / "out.jsonl").exists()
    monkeypatch.setattr(prediction_file, "_ROWS_AT_ONCE", 5)
    for rows, room, computed in ((ROWS, 6, 7), ([{"prompt": "New"}, *ROWS[::-1]], 6, 1), (ROWS[:2], 3, 2)):
        found = predict("in.jsonl", rows, *(["--max-tokens", "3", "--overwrite"] if room == 3 else []))
        assert found == [row | {"prediction": plainly(trained, user(row["prompt"]), room)} for row in rows]
        assert f"computed now: {computed}." in predict.said
    assert "with another model" in predict("in.jsonl", ref="default", status=1)
    assert predict("in.jsonl", None, "--overwrite", ref="default") == predict(
        "in.jsonl", ref="default", output="b"
    )


def test_neither_the_input_nor_an_unrelated_file_is_lost(predict, tmp_path):
    predict("in.jsonl", ROWS[:1])
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    for output in ("in.jsonl", "link.jsonl"):
        assert "is the input" in predict("in.jsonl", None, "--overwrite", output=output, status=1)
    assert "another input file" in predict("other.jsonl", ROWS[1:2], status=1)
    (tmp_path / "out.jsonl").write_text("mine\n")
    assert "--overwrite" in predict("in.jsonl", status=1)
    assert (tmp_path / "out.jsonl").read_text() == "mine\n" and json_lines(tmp_path / "in.jsonl") == ROWS[:1]


def test_bad_rows_are_named_before_any_is_answered(predict, tmp_path):
    content = f'{{"prompt": "Hi"}}\n\n{{"prompt": \n{{"ask": "Hi"}}\n{{"prompt": "{"¤" * 300}"}}\n'
    said = predict("in.jsonl", content, status=1)
    for expected in (
        "row 2 (line 3): is not valid JSON",
        "add `--columns prompt=ask`",
        "holds 512",
        "3 of 4",
    ):
        assert expected in said
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    found = predict("in.jsonl", None, "--allow-bad-rows")
    assert [row["prediction"] is None for row in found] == [False, True, True, True]
    assert found[2]["ask"] == "Hi" and found[2]["prediction_error"].startswith("row 3")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"prediction": "', '"prediction": "Corrected ', 1),
        lambda text: text.partition("\n")[0] + "\n",
        lambda text: text + "# Checked.\n",
    ],
)
def test_an_output_that_was_edited_is_kept(predict, tmp_path, edit):
    first, output = predict("in.jsonl", ROWS[:2]), tmp_path / "out.jsonl"
    output.write_text(edited := edit(output.read_text()))
    assert "has been changed since `predict` wrote it" in predict("in.jsonl", status=1)
    assert output.read_text() == edited
    assert predict("in.jsonl", None, "--overwrite") == first


def test_an_edit_made_while_it_runs_is_kept(predict, tmp_path, monkeypatch):
    def edit_then_add(cache, batch, add=PredictionCache.add):
        (tmp_path / "out.jsonl").write_text("mine\n")
        add(cache, batch)

    predict("in.jsonl", ROWS[:1])
    monkeypatch.setattr(PredictionCache, "add", edit_then_add)
    assert "may have been corrected" in predict("in.jsonl", ROWS[:2], status=1)
    assert (tmp_path / "out.jsonl").read_text() == "mine\n"


def test_predictions_for_rows_that_the_input_has_lost_are_kept(predict, tmp_path):
    first = predict("in.jsonl", ROWS[:3])
    assert "lacks 2 of its rows" in predict("in.jsonl", ROWS[2:6], status=1)
    assert json_lines(tmp_path / "out.jsonl") == first


def test_an_output_with_no_recorded_hash_is_only_added_to(predict, tmp_path):
    def forget_hash():
        origin = tmp_path / ".out.jsonl.resume/origin.json"
        origin.write_text(origin.read_text().replace("sha256", "input file"))

    predict("in.jsonl", ROWS[:1])
    forget_hash()
    rows = predict("in.jsonl", ROWS[:2])
    forget_hash()
    (tmp_path / "out.jsonl").write_text(json.dumps(rows[0] | {"prediction": "Corrected"}) + "\n")
    assert "may have been corrected" in predict("in.jsonl", status=1)


def test_a_private_output_stays_private(predict, tmp_path):
    predict("in.jsonl", ROWS[:1])
    (tmp_path / "out.jsonl").chmod(0o600)
    for options in ([], ["--overwrite"]):
        predict("in.jsonl", ROWS[:2], *options)
        assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / ".out.jsonl.resume").stat().st_mode & 0o777 == 0o700


def test_a_copied_project_carries_on_or_is_told_what_it_lacks(trained, tmp_path):
    command, folder = (
        ["predict", "rough", "in.jsonl", "--output", "out.jsonl", "--max-tokens", "2"],
        copy(trained),
    )
    folder.path = shutil.copytree(trained.path, tmp_path / "first", symlinks=True)
    folder.write("in.jsonl", ROWS[:2])
    folder.command(*command)
    folder.path = shutil.copytree(folder.path, tmp_path / "second", symlinks=True)
    folder.write("in.jsonl", ROWS[:3])
    assert "computed now: 1." in folder.command(*command)
    shutil.rmtree(folder.path / ".lm_assets")
    assert "If it is a copy, copy that folder too" in folder.command(*command, status=1)


def test_a_full_disk_is_named_and_costs_no_saved_answer(predict, tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = predict("in.jsonl", ROWS[:1])
    with monkeypatch.context() as patch:
        patch.setattr(prediction_output, "sync", full)
        assert "out.jsonl cannot be written, since its disk is full" in predict("in.jsonl", ROWS, status=1)
    assert json_lines(tmp_path / "out.jsonl") == first
    assert not (tmp_path / ".out.jsonl.resume/draft").exists()
    predict("in.jsonl")
    assert "computed now: 0." in predict.said


@pytest.mark.slow
def test_a_disk_with_no_room_for_even_a_temporary_file_is_named(trained, tmp_path):
    files = [trained.write(tmp_path / "in.jsonl", ROWS[:1]), "--output", tmp_path / "out.jsonl"]
    limited = 'unset TORCHINDUCTOR_CACHE_DIR; ulimit -f 0; exec "$@"'
    command = ["sh", "-c", limited, "sh", BIN / "lm-assets", "predict", "rough", *files]
    done = subprocess.run(command, cwd=trained.path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "disk is full" in done.stderr and "Traceback" not in done.stderr
