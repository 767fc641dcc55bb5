"""A small file cannot ask for endless work."""

import io
import zipfile

import openpyxl
import pytest

from lm_assets.data import limits
from lm_assets.errors import UserError
from lm_assets_tests.data.test_readers import contents

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def workbook(path, rows):
    """A question and its answer, and then these rows as XML."""
    book, stored = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["question", "answer"])
    book.active.append(["Figs?", "Nine."])
    book.save(stored)
    with zipfile.ZipFile(stored) as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as changed:
        for name in plain.namelist():
            changed.writestr(name, plain.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    return path


def test_a_wide_table_is_read_unless_nearly_all_of_it_is_missing(tmp_path):
    header = ",".join(["question", "answer", *(f"c{n}" for n in range(40_000))])
    (path := tmp_path / "wide.csv").write_text(f"{header}\nFigs?,Nine.{',1' * 40_000}\n")
    assert contents(path) == [["Figs?", "Nine."]]
    path.write_text(header + "\nFigs?,Nine." * 100_000)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="limit of 100 empty cells"):
        patch.setattr(limits, "EMPTY_CELLS", 100_000)
        contents(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>', "row past the limit"),
        ("".join(f'<row r="{n}"><c r="XFD{n}"/></row>' for n in range(3, 2000)), "empty cells"),
        ('<row r="3"/>' * 2_000_000, "tags for each of its bytes"),
    ],
    ids=["far row", "far column", "empty rows"],
)
def test_a_workbook_of_nothing_is_refused(tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(limits, "SHEET_ROWS", 5000)
    monkeypatch.setattr(limits, "EMPTY_CELLS", 100_000)
    with pytest.raises(UserError, match=message):
        contents(workbook(tmp_path / "book.xlsx", rows))


def test_an_endless_numbered_list_is_refused(tmp_path):
    (path := tmp_path / "list.html").write_text("<ol>" + "<li>a" * 10_001)
    with pytest.raises(UserError, match="limit of 10,000 items"):
        contents(path)


def test_a_document_of_empty_paragraphs_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "empty.docx", "w", zipfile.ZIP_DEFLATED) as document:
        body = "<w:p/>" * 3_000_000
        document.writestr(
            "word/document.xml", f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'
        )
    with pytest.raises(UserError, match=r"empty\.docx: has more than the limit of 8 tags"):
        contents(path)
