"""The manual's links, commands and length."""

import re
import shlex
from collections import Counter
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from lm_assets.cli.main import parser
from lm_assets_tests.project import ROOT

MARKDOWN = MarkdownIt("commonmark").enable("table")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens = MARKDOWN.parse(page.read_text())
    titles = [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(part.content for part in title).lower() for title in titles)
    names = Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}


def broken_links(page):
    parts = (part for token in MARKDOWN.parse(page.read_text()) for part in token.children or ())
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            yield link


def test_every_relative_link_and_anchor_resolves():
    assert [f"{page.name}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_a_missing_page_picture_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `a_b` key, again\n\n[1](#the-a_b-key-again) [2](a.md#gone) ![3](gone.png)\n\n"
        "| x |\n|-|\n| [4](gone.md) [5](https://a.test) |\n\n```\n# Code\n[6](code.md)\n```\n[7](#code)\n"
    )
    assert list(broken_links(page)) == ["a.md#gone", "gone.png", "gone.md", "#code"]


def test_every_command_in_a_code_block_is_one_that_the_program_takes():
    blocks = [
        token.content for page in PAGES for token in MARKDOWN.parse(page.read_text()) if token.type == "fence"
    ]
    commands = [command for block in blocks for command in re.findall(r"^lm-assets ([^&\n]*)", block, re.M)]
    assert len(commands) > 50
    for command in commands:
        parser().parse_args(shlex.split(command, comments=True))


def test_the_manual_stays_short():
    pages = [page.read_text() for page in (ROOT / "docs").glob("*.md")]
    assert len(pages) <= 20
    assert sum(len(page.split()) for page in pages) <= 36_000
