"""Puts a report's content, style and scripts into one HTML document.

Users' text reaches the page only as JSON, which the scripts put into text nodes. The page's policy lets
nothing else run, and nothing be fetched.
"""

import base64
import hashlib
import html
import json
import math
from pathlib import Path
from string import Template
from typing import Any

_STATIC = Path(__file__).with_name("static")
_SCRIPTS = ("elements", "charts", "card", "answers", "matrix", "evaluation", "report")
"""They share one scope, and the last draws the page."""


def html_document(content: dict[str, Any]) -> bytes:
    style = _read("report.css")
    script = '"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    data = json.dumps(_finite(content), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    parts = {"title": html.escape(content["title"]), "policy": policy, "style": style, "script": script}
    # Half of a surrogate pair is written as JSON's own escape for it.
    return Template(_read("report.html")).substitute(parts, data=data).encode(errors="backslashreplace")


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _source(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def _finite(value: Any) -> Any:
    """JSON has no NaN, which a run that diverged can have."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
