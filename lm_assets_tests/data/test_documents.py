import gzip
import io
import zipfile
from importlib import metadata

import pypdf
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from lm_assets.data.limits import BadFile
from lm_assets.data.readers import documents
from lm_assets.data.readers.rows import read_rows
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source

CODE = "def f(x):\n\n\treturn x * 2  # <b>\n"
PAGE = """<!doctype html><html><head><title>Tab</title><style>p {color: red}</style></head><body>
<nav><a href="/">Home</a></nav><header>Café</header><footer>news</footer><h1>Tea &amp; cake</h1>
<p>One <b>bold</b>
word, a <a href="x">link</a> and snake_case * 2.<script>alert(1)</script><!-- note -->
<ul><li>a<li>b</ul><pre>if x:
    y()</pre><table><tr><td>k<td>v<tr><td>1<td>2</table><p hidden>No.</p></body></html>"""
PAGE_TEXT = (
    "Café\n\nnews\n\n# Tea & cake\n\nOne bold word, a link and snake_case * 2.\n\n- a\n- b\n\n"
    "```\nif x:\n    y()\n```\n\n| k | v |\n| --- | --- |\n| 1 | 2 |"
)


def pdf(*pages, password=None):
    """A page of `None` is a picture."""
    stored = io.BytesIO()
    with PdfPages(stored) as out:
        for text in pages:
            figure = Figure((3, 1))
            figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
            out.savefig(figure)
    if password is not None:
        writer, stored = pypdf.PdfWriter(clone_from=stored), io.BytesIO()
        writer.encrypt(password, "owner", algorithm="AES-128")
        writer.write(stored)
    return stored.getvalue()


def docx(body, **parts):
    stored = io.BytesIO()
    spaces = {"w": "wordprocessingml/2006/main", "m": "officeDocument/2006/math"}
    names = " ".join(f'xmlns:{key}="http://schemas.openxmlformats.org/{end}"' for key, end in spaces.items())
    with zipfile.ZipFile(stored, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in ({"document": f"<w:body>{body}</w:body>"} | parts).items():
            archive.writestr(f"word/{name}.xml", f"<w:{name} {names}>{content}</w:{name}>")
    return stored.getvalue()


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def texts(project, name, content, **options):
    rows = read_rows(
        project.write(name, content), Source(name, **options), lambda _: None, project.log.append
    )
    return [text for _, text in rows]


def test_folder_of_documents_is_trained_on(project):
    files = {
        "a.pdf": pdf("From a page."),
        "b.docx": docx(paragraph("From Word.")),
        "c.html": "<p>From the web.",
    }
    for name, content in (files | {"d.py": CODE, "requirements.txt": "numpy\n", "logo.png": b"\0"}).items():
        project.write(f"data/{name}", content)
    tokenizer = AutoTokenizer.from_pretrained(project.model)
    examples = project.recipe().examples()
    assert {e["source"]: tokenizer.decode(e["input_ids"], skip_special_tokens=True) for e in examples} == {
        "data/a.pdf": "From a page.",
        "data/b.docx": "From Word.",
        "data/c.html": "From the web.",
        "data/d.py": CODE,
    }


def test_pdf_gives_its_pages_and_names_those_with_no_text(project):
    content = pdf("Première page.", None, "Third page.")
    assert texts(project, "a.pdf", content) == ["Première page.\n\nThird page."]
    assert project.log == ["no text was found on page 2; a scanned page needs OCR"]
    assert texts(project, "a.pdf", content, records="paragraph") == ["Première page.", "Third page."]
    assert texts(project, "a.pdf", pdf("Open to read.", password="")) == ["Open to read."]


def test_docx_gives_tables_footnotes_and_accepted_changes(project):
    cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in "kv")
    body = (
        f'<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr>{run("Title")}</w:p>'
        f"<w:p>{run('a &lt;b&gt; ')}<w:ins>{run('new')}</w:ins><w:del>{run('old')}</w:del>"
        '<w:r><w:footnoteReference w:id="2"/></w:r><m:oMath/></w:p>'
        f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    )
    content = docx(body, footnotes=f'<w:footnote w:id="2">{paragraph("Aside.")}</w:footnote>')
    assert texts(project, "a.docx", content) == [
        "# Title\n\na <b> new[1]\n\n| k | v |\n| --- | --- |\n\n1. Aside."
    ]
    assert project.log == ["its equations are left out"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.html", PAGE),
        ("crlf.HTM", PAGE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("utf16.html", PAGE.encode("utf-16")),
        ("declared.html", PAGE.replace("<head>", '<head><meta charset="windows-1252">').encode("cp1252")),
        ("a.html.gz", gzip.compress(PAGE.encode(), mtime=0)),
    ],
    ids=lambda value: str(value)[:13],
)
def test_html_gives_what_a_reader_sees(project, name, content):
    assert texts(project, name, content) == [PAGE_TEXT]


def test_a_byte_order_mark_outranks_the_option_which_outranks_the_declared_encoding(project):
    page = '<meta charset="koi8-r"><p>Да'
    assert texts(project, "a.html", page.encode("koi8-r")) == ["Да"]
    assert texts(project, "a.html", page.encode("cp1251"), encoding="cp1251") == ["Да"]
    assert texts(project, "a.html", page.encode("utf-8-sig"), encoding="cp1251") == ["Да"]


def test_html_that_declares_nothing_is_utf8_however_few_its_accents(project):
    assert texts(project, "a.html", "<p>Plain words." * 400 + "<p>£5")[0].endswith("\n£5")


def test_html_with_only_a_script_has_no_text(project):
    assert texts(project, "a.html", "<script>render()</script>") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", lambda: pdf(None), "has no text, so it may be a scan; add the text with OCR"),
        ("a.pdf", lambda: pdf("Secret.", password="key"), "is encrypted; save a copy without its password"),
        ("a.pdf", lambda: "<html>Not found</html>", "cannot be read as a PDF"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(500), "is encrypted, or in Word's old format"),
        ("a.docx", lambda: "words", "is not a Word document"),
        ("a.html", lambda: PAGE.encode("cp1252"), "set `encoding`"),
        ("a.html", lambda: "<div>" * 3000 + "deep", "nested too deeply"),
        ("a.html", lambda: '<meta charset="klingon"><p>Hi', "declares the unknown encoding `klingon`"),
    ],
)
def test_document_that_cannot_be_read_says_why(project, name, content, message):
    with pytest.raises(BadFile, match=message):
        texts(project, name, content())


def test_missing_extra_is_named_and_code_needs_none(project, monkeypatch):
    assert documents.reader_libraries(project.path / "a.pdf", "a.pdf") == {"pypdf": pypdf.__version__}

    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(UserError, match=r"a.pdf: reading it needs pypdf.*lm-assets\[documents\]"):
        texts(project, "a.pdf", b"")
    assert texts(project, "a.py", CODE) == [CODE]
