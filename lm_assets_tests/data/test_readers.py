import csv
import datetime
import gzip
import io
import json
import os
import re
import resource
import subprocess
import tempfile
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_assets.data.corpus import read_records, write_corpus
from lm_assets.data.limits import BadFile
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns, Source
from lm_assets_tests.project import BIN

PAIRS = [["Où, alors?", 'Là; "ici"'], ["007", "two\nlines"]]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def records(path, **options):
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(
            SourceFile(path, path.name, Source(str(path), **options), "train"),
            None,
            0,
            Path(folder),
            print,
            False,
        )
        return [(row, record) for row, _, record in read_records(Path(folder))]


def contents(path, **options):
    return [r.text or [message["content"] for message in r.messages] for _, r in records(path, **options)]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, stored = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(stored)
    return stored.getvalue()


def arrow(rows, writer):
    data, stored = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(stored, data.schema) as out:
        out.write_table(data)
    return stored.getvalue()


HEADED = [["question", "answer"], *PAIRS]
SAVED = {
    "clean.jsonl": LINES,
    "blank-and-crlf.JSONL": "\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "capitals.jsonl": LINES.replace('"question"', '"Question "'),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.csv.zst": pa.compress(table(HEADED).encode(), "zstd", asbytes=True),
    "clean.csv": table(HEADED),
    "semicolons.csv": "sep=;\n" + table(HEADED, delimiter=";"),
    "titled.csv": table(
        [["Questions, and answers", ""], [], ["QUESTION", " Answer"], PAIRS[0], ["", ""], PAIRS[1]]
    ),
    "utf16.tsv": table(HEADED, delimiter="\t").encode("utf-16"),
    "a.xlsx": workbook(Notes=[["Made on Monday"]], Data=[["A title"], [], *HEADED]),
    "a.parquet": arrow(ROWS, pq.ParquetWriter),
    "file.arrow": arrow(ROWS, pa.ipc.new_file),
    "stream.arrow": arrow(ROWS, pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_records(project, name):
    path = project.write(name, SAVED[name])
    assert contents(path) == PAIRS
    assert [row for row, _ in records(path)] == [1, 2]


TEXT = st.text(st.characters(codec="utf-8"), min_size=1, max_size=30).filter(
    lambda text: text.strip(" \t\x1a").strip()
)
WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False).encode(),
    "csv": lambda rows: table([rows[0], *(row.values() for row in rows)]).encode(),
    "tsv": lambda rows: table([rows[0], *(row.values() for row in rows)], delimiter="\t").encode(),
    "parquet": lambda rows: arrow(rows, pq.ParquetWriter),
}


@pytest.mark.parametrize("kind", WRITERS)
@given(pairs=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=8))
def test_reading_loses_adds_and_reorders_nothing(kind, pairs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"a.{kind}"
        path.write_bytes(
            WRITERS[kind]([{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
        )
        assert contents(path) == [list(pair) for pair in pairs]


def test_json_array_larger_than_the_read_buffer(project):
    texts = [f"{number} " + "é\\" * (number % 700) for number in range(4000)]
    assert (
        contents(project.write("a.json", json.dumps([{"text": text, "n": 1.5e3} for text in texts]))) == texts
    )


@pytest.mark.parametrize(
    ("unit", "expected"),
    [(None, [" a\nb ", "c"]), ("line", [" a", "b ", "c"]), ("file", ["\n a\nb \n \n\nc\n"])],
)
def test_units_of_a_text_file(project, unit, expected):
    assert contents(project.write("a.txt", "\r\n a\r\nb \r\n \r\n\r\nc\r\n"), records=unit) == expected


def test_markdown_is_one_record(project):
    assert contents(project.write("a.md", "# A\n\nb\n")) == ["# A\n\nb\n"]


def test_unquoted_tables(project):
    assert contents(project.write("a.tsv", 'prompt\tanswer\n"Hi" he said\t5" nail\n')) == [
        ['"Hi" he said', '5" nail']
    ]
    assert contents(project.write("a.csv", 'text\none, two\n"three, four"\n')) == ["one, two", "three, four"]


def test_cells_read_as_the_sheet_shows_them(project):
    rows = [["question", "answer"], ["When?", datetime.date(2024, 3, 1)], ["Sum?", 0.1 + 0.2], ["None?", 0]]
    assert [pair[1] for pair in contents(project.write("a.xlsx", workbook(S=rows)))] == [
        "2024-03-01",
        "0.3",
        "0",
    ]


def test_options_settle_what_is_ambiguous(project):
    assert contents(project.write("a.csv", table(HEADED).encode("cp1252")), encoding="cp1252") == PAIRS
    assert contents(project.write("a.xlsx", workbook(A=HEADED[:2], B=HEADED)), sheet="b") == PAIRS
    nested = project.write("a.jsonl", [{"q": {"text": "Why?"}, "answers": [{"text": "So."}]}])
    assert contents(nested, columns=Columns(prompt="q.text", completion="answers.0.text")) == [
        ["Why?", "So."]
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"question": "x", \n', r"a.jsonl, row 3 \(line 4\): is not valid JSON"),
        ("a.jsonl", '{"q": "x", "a": "y"}\n', r"fields \(q, a\).*`columns: \{prompt: q, completion: a\}`"),
        ("a.jsonl", '{"question": "x", "answer": " "}\n', "row 1: `answer` is empty"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "row 1: is not valid Unicode"),
        ("a.jsonl", "[" * 5000 + "\n", "nested deeper than the limit of 100"),
        ("a.jsonl", LINES + '{"text": "a", "m": ' + "[" * 101 + "]" * 101 + "}\n", "row 3: is nested deeper"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"007"', "007"), "line 7 is not valid JSON"),
        ("a.csv", table(HEADED).encode("cp1252"), "row 1 .*`encoding: cp1252`"),
        ("a.csv", "question,answer\na,b,c\n", "has 3 cells under 2 headings"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "line 2 has an unmatched quote"),
        ("a.csv", "text,Text\na,b\n", "two columns called `text`"),
        ("a.xlsx", workbook(A=HEADED, B=HEADED), "`sheet: A`"),
        ("a.xlsx", workbook(A=[HEADED[0], ["x", "#DIV/0!"]]), "cell B2 holds the error"),
        ("a.xlsx", "not a workbook", "is not a workbook"),
        ("a.parquet", SAVED["a.parquet"][:-20], "cannot be read as parquet"),
        ("a.jsonl.gz", SAVED["a.jsonl.gz"][:-20], "cannot be read as gzip"),
        ("a.png", "x", "is not a type that is read"),
        (
            "a.xlsx",
            workbook(A=[*HEADED, ["x", "=1+1"]]),
            "row 3.*cell B4 holds a formula with no saved value",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_the_place_and_the_cause(project, name, content, message):
    with pytest.raises(UserError, match=message):
        records(project.write(name, content))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["long.jsonl", "long.json", "long.csv", "long.txt", "bomb.jsonl.zst"])
def test_input_past_a_limit_is_refused_under_a_memory_cap(project, name):
    with pa.output_stream(project.write(f"data/{name}", "")) as out:
        out.write(
            {"long.csv": b"text\n", "long.json": b'[{"text": "', "long.jsonl": b'{"text": "'}.get(name, b"")
        )
        for _ in range(300 if "bomb" in name else 40):
            out.write(b'{"text": "again"}\n' * 60_000 if "bomb" in name else b"word " * 200_000)
    project.recipe()
    done = subprocess.run(
        [BIN / "lm-assets", "inspect"],
        cwd=project.path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    assert done.returncode == 1
    assert f"data/{name}" in done.stderr
    assert "the limit of" in done.stderr
    assert "Traceback" not in done.stderr


def test_folders_and_globs_take_each_data_file_once(project):
    for name in ("b.jsonl", "sub/a.jsonl", "README.md", ".hidden.jsonl", "~$lock.xlsx", "picture.png"):
        project.write(f"data/{name}", LINES)
    datasets.Dataset.from_list(ROWS).save_to_disk(project.path / "data/saved")
    project.write("data/saved/cache-1.arrow", SAVED["stream.arrow"])
    project.recipe(data={"sources": ["data", "data/**/*.jsonl"]})
    names = ["data/b.jsonl", "data/saved/data-00000-of-00001.arrow", "data/sub/a.jsonl"]
    assert [(e["source"], e["row"]) for e in project.examples()] == [
        (name, row) for name in names for row in (1, 2)
    ]


def with_formula(saved, stale):
    """A workbook whose cell B2 is as another program writes it."""
    stored = io.BytesIO()
    made = workbook(S=[["question", "answer", "note"], ["Sum?", "=1-1", "=1+1"]])
    with zipfile.ZipFile(io.BytesIO(made)) as old, zipfile.ZipFile(stored, "w") as new:
        for name in old.namelist():
            text = re.sub('<c r="B2".*?</c>', saved, old.read(name).decode())
            new.writestr(name, text if stale else text.replace('fullCalcOnLoad="1"', ""))
    return stored.getvalue()


def test_formula_is_read_only_where_its_value_was_worked_out(project):
    zero, blank = '<c r="B2"><f>1-1</f><v>0</v></c>', '<c r="B2" t="str"><f>""</f><v></v></c>'
    assert contents(project.write("a.xlsx", with_formula(zero, stale=False))) == [["Sum?", "0"]]
    with pytest.raises(UserError, match="B2 holds a formula with no saved value; open and save"):
        contents(project.write("a.xlsx", with_formula(zero, stale=True)))
    with pytest.raises(UserError, match="`answer` is empty"):
        contents(project.write("a.xlsx", with_formula(blank, stale=False)))


def repeating(shape):
    """5,000 times one value of a megabyte."""
    value = pa.array(["word " * 200_000])
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int32()), value)
    if shape == "view":
        _, view, data = (one := value.cast(pa.string_view())).buffers()
        texts = pa.Array.from_buffers(one.type, 5000, [None, pa.py_buffer(view.to_pybytes() * 5000), data])
    elif shape == "runs":
        texts = pa.RunEndEncodedArray.from_arrays([5000], value)
    elif shape == "nested":
        texts = pa.ListArray.from_arrays([0, 5000], pa.StructArray.from_arrays([texts], ["content"]))
    return pa.table({"text": texts})


@pytest.mark.parametrize(
    "name",
    [f"{shape}.{kind}" for shape in ("flat", "nested") for kind in ("parquet", "plain.parquet", "arrow")]
    + ["view.arrow", "runs.arrow"],
)
def test_small_file_that_repeats_a_large_value_is_refused_before_its_first_row(project, name):
    data, path = repeating(name.partition(".")[0]), project.path / name
    if name.endswith(".parquet"):
        pq.write_table(data, path, store_schema="plain" not in name, dictionary_pagesize_limit=1 << 30)
    else:
        with pa.ipc.new_file(path, data.schema) as out:
            out.write_table(data)
    assert path.stat().st_size < 1_200_000
    with pytest.raises(BadFile, match="the limit of 200 times its size"):
        next(read_rows(path, Source(name), print))


def test_dictionaries_of_ordinary_size_are_read(project):
    data = pa.table({key: pa.array([row[key] for row in ROWS] * 50).dictionary_encode() for key in ROWS[0]})
    pq.write_table(data, project.path / "a.parquet", row_group_size=30)
    assert contents(project.path / "a.parquet") == PAIRS * 50


def test_json_columns_are_read_as_datasets_reads_them(project):
    calls = [{"role": "user", "content": "Hi"}, {"role": "assistant", "arguments": {"unit": None, "n": 1}}]
    features = datasets.Features(messages=datasets.List(datasets.Json()), meta={"tools": datasets.Json()})
    saved = datasets.Dataset.from_list([{"messages": calls, "meta": {"tools": [1, "a"]}}], features=features)
    saved.to_parquet(project.path / "a.parquet")
    saved.save_to_disk(project.path / "saved")
    for path in (project.path / "a.parquet", project.path / "saved/data-00000-of-00001.arrow"):
        assert [row for _, row in read_rows(path, Source("a"), print)] == list(saved)
        assert saved[0]["messages"] == calls


def test_name_that_is_not_utf8_is_the_cause_given(project):
    project.write(os.fsdecode(b"data/caf\xe9.jsonl"), LINES)
    with pytest.raises(UserError, match=r"data/caf\\xe9.jsonl: its name.* is not valid UTF-8; rename it"):
        project.recipe().examples()


def test_each_instance_of_a_self_instruct_task_is_a_record_of_its_row(project):
    instances = [{"input": "", "output": "Figs."}, {"input": "A red one.", "output": "Plums."}]
    path = project.write("a.jsonl", [{"id": 7, "instruction": "Name a fruit.", "instances": instances}])
    assert contents(path) == [["Name a fruit.", "Figs."], ["Name a fruit.\n\nA red one.", "Plums."]]
    assert [row for row, _ in records(path)] == [1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_table_in_any_unicode_encoding_needs_no_option(project, encoding):
    """Statistical detectors often take UTF-8 with one late accent for something else."""
    pairs = [["More?", "Yes"]] * 400 + [["Price?", "£5"]]
    assert contents(project.write("a.csv", table([HEADED[0], *pairs]).encode(encoding))) == pairs
