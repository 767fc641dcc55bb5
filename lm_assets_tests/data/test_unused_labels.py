"""A table whose labels or pictures would be left out is refused, and a corpus is not."""

import pytest

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns
from lm_assets_tests.data.test_readers import contents

PAGE = "A long page about figs. " * 30


def table(tmp_path, header, *rows):
    (path := tmp_path / "rows.csv").write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.mark.parametrize(
    ("field", "rows"),
    [
        ("label", ["Buy now,1", "Tea?,0"]),
        ("Category", ["Lost my card,card", "Lost it again,card"]),
        ("sentiment", [f"{PAGE},good"]),
        ("response", ["Tea?,Yes please"]),
        ("desk", [f"Ticket {n},{'billing' if n < 5000 else 'sales'}" for n in range(5001)]),
        ("grade", [f"Essay {n},{n % 3}" for n in range(9)]),
        ("french", ["Good day,Bonjour", "Thanks,Merci bien"]),
    ],
)
def test_a_label_is_refused_with_the_columns_of_each_reading(tmp_path, field, rows):
    path = table(tmp_path, f"text,{field}", *rows)
    readings = (
        rf"{{prompt: text, completion: {field}}}.*{{prompt: {field}, completion: text}}.*{{text: text}}"
    )
    with pytest.raises(UserError, match=rf"rows.csv: .*without its `{field}`.*{readings}"):
        contents(path)
    first = rows[0].split(",")
    assert contents(path, columns=Columns(prompt="text", completion=field))[0] == first
    assert contents(path, columns=Columns(text="text"))[0] == first[0]
    assert contents(path, columns=Columns(ignore=(field,)))[0] == first[0]


@pytest.mark.parametrize(
    ("header", "row", "advice"),
    [
        ("file_name,text", "01.PNG,A fig", "{text: text}"),
        ("image,text", f"a.jpg,{PAGE}", "{text: text}"),
        ("file_name,question,answer", "01.wav,What?,A fig", "{ignore: [file_name]}"),
    ],
)
def test_pictures_are_not_left_out_in_silence(tmp_path, header, row, advice):
    with pytest.raises(UserError, match=r"pictures or recordings|is not text") as refusal:
        contents(table(tmp_path, header, row))
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("text,url,id,source", "Short {n},https://example.org/{n},{n},site{odd}"),
        ("text,title,Unnamed: 0,created_at,ref", "Short {n},On figs {n},{n},2020-01-0{odd},a{n}f"),
        ("text,file_name,label", "Short {n},notes{n}.txt,"),
        ("text,dump,score,genre,image_url", PAGE + ",crawl,{odd},kind {odd},https://example.org/{n}.jpg"),
    ],
)
def test_fields_that_describe_a_corpus_are_no_labels(tmp_path, header, row):
    assert len(contents(table(tmp_path, header, *(row.format(n=n, odd=n % 2) for n in range(8))))) == 8


def test_a_file_that_is_only_excluded_may_have_labels(project):
    project.write("data/a.txt", "Buy now\n\nTea?\n")
    project.write("test.csv", "text,label\nBuy now,spam\n")
    assert [entry["row"] for entry in project.recipe(data={"exclude": ["test.csv"]}).removed()] == [1]
