"""The text of PDF, DOCX and HTML files, by the libraries of the `documents` extra."""

import logging
import re
import warnings
import zipfile
from importlib import metadata
from pathlib import Path

from lm_assets.data import limits
from lm_assets.data.limits import BadFile
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.splits import listed
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.progress import Log

_HTML = ("beautifulsoup4", "lxml", "markdownify")
_LIBRARIES = {"pdf": ("pypdf",), "docx": ("mammoth", *_HTML), "html": _HTML}
_NOT_CONTENT = "head, script, style, template, noscript, nav, svg, [hidden]"
# mammoth links a note's number to the note, and the note back to it with an arrow.
_NOTE_LINK = re.compile(r'<sup><a href="#\w+note-[^>]*>(.*?)</a></sup>| <a href="#\w+note-ref-[^>]*>.</a>')
_STYLING = ["a", "b", "strong", "i", "em", "img", "video"]
# markdownify does not treat these as blocks, and would run their words together.
_BLOCKS = "address, aside, details, fieldset, figure, footer, form, header, legend, main, option, summary"


def reader_libraries(path: Path, name: str) -> dict[str, str]:
    """The versions of the libraries that decide what text a file gives. `name` is what messages call it."""
    try:
        return {
            library: metadata.version(library) for library in _LIBRARIES.get(file_kind(path)[0] or "", ())
        }
    except metadata.PackageNotFoundError as error:
        raise UserError(
            f"{name}: reading it needs {error.name}; run `pip install 'lm-assets[documents]'`."
        ) from None


def pdf_text(path: Path, log: Log) -> str:
    with IMPORT_LOCK:
        import pypdf

    # pypdf logs each flaw that it repairs, and the user need not act on those.
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    pages, scanned, size = [], [], 0
    try:
        with path.open("rb") as stored:
            for number, page in enumerate(pypdf.PdfReader(stored).pages, 1):
                if text := page.extract_text().strip():
                    pages.append(text)
                elif (drawn := page.get_contents()) is not None and drawn.get_data().strip():
                    scanned.append(str(number))
                if (size := size + len(text)) > limits.RECORD_CHARACTERS:
                    raise BadFile(limits.TOO_LONG)
    except BadFile:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise BadFile("is encrypted; save a copy without its password, as `qpdf --decrypt` does") from None
    except Exception as error:  # A damaged file can raise anything.
        raise BadFile(f"cannot be read as a PDF ({first_line(error)}); save or download it again") from None
    if not pages:
        raise BadFile(
            "has no text, so it may be a scan; add the text with OCR, as `ocrmypdf` does, or remove it"
        )
    if scanned:
        log(f"no text was found on page {listed(scanned)}; a scanned page needs OCR")
    return "\n\n".join(pages)


def docx_text(path: Path, log: Log) -> str:
    with IMPORT_LOCK:
        import mammoth

    try:
        with path.open("rb") as stored:
            if stored.read(4) == b"\xd0\xcf\x11\xe0":
                raise BadFile("is encrypted, or in Word's old format; save it as .docx without a password")
            with zipfile.ZipFile(stored) as archive:
                if limits.check_archive(path.stat().st_size, archive) > limits.DOCX_TAGS:
                    raise BadFile(f"has more than the limit of {limits.DOCX_TAGS:,} tags; split it")
            converted = mammoth.convert_to_html(stored, convert_image=lambda image: [])
    except BadFile:
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise BadFile(f"is not a Word document ({first_line(error)}); save it again as .docx") from None
    if any("oMath" in warning.message for warning in converted.messages):
        log("its equations are left out")
    return _markdown(_NOTE_LINK.sub(r"\1", converted.value))


def html_text(content: bytes, encoding: str | None) -> str:
    with IMPORT_LOCK:
        from bs4.dammit import EncodingDetector

    page = EncodingDetector(content, user_encodings=[encoding] if encoding else [], is_html=True)
    page.chardet_encoding = "utf-8"  # For a page that declares none. A guess often misreads UTF-8.
    try:
        return _markdown(page.markup.decode(next(page.encodings)))
    except LookupError:
        raise BadFile(f"declares the unknown encoding `{page.declared_encoding}`; set `encoding`") from None


def _markdown(html: str) -> str:
    """Converts HTML to Markdown that keeps its headings, lists, tables and code."""
    with IMPORT_LOCK:
        from bs4 import BeautifulSoup, UnusualUsageWarning
        from markdownify import MarkdownConverter

    if len(html) > limits.RECORD_CHARACTERS:
        raise BadFile(limits.TOO_LONG)
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(html, "lxml", huge_tree=True)
    for element in page.select(_NOT_CONTENT):
        element.extract()
    for element in page.select(_BLOCKS):
        element.name = "div"
    # markdownify counts the items before each one.
    if any(len(items("li", recursive=False)) > limits.NUMBERED_ITEMS for items in page("ol")):
        raise BadFile(
            f"has a numbered list longer than the limit of {limits.NUMBERED_ITEMS:,} items; split it"
        )
    converter = MarkdownConverter(
        strip=_STYLING,
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        wrap=True,  # With no width, it joins the lines of a paragraph, as a browser does.
        wrap_width=None,
        sub_symbol="<sub>",
        sup_symbol="<sup>",
    )
    try:
        return converter.convert_soup(page.html or page).strip()
    except RecursionError:
        raise BadFile("has elements that are nested too deeply to read; flatten it") from None
