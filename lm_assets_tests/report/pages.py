"""Writes reports, and reads them back."""

import json
from pathlib import Path

from bs4 import BeautifulSoup

QUICK = {"adapter": {"init": "default"}, "train": {"steps": 2}}
MARKUP = [
    "</script><script>document.title = 'ran'</script>",
    "<img src=x onerror=\"document.title = 'ran'\">",
    "<!--<script> $data ${script} &amp; \u2028 שלום",
    "wide" * 30,
]


def report(project, *refs):
    return Path(project.command("report", *refs).strip())


def content(path):
    return json.loads(BeautifulSoup(path.read_bytes(), "lxml").find(id="content").string)
