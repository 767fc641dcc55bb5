"""Rules for a teacher or a judge. No message quotes a server's values, since one may be a key."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

from lm_assets.recipe.rules import Fault
from lm_assets.recipe.schema.named_model import NamedModel, Server, recipe_of
from lm_assets.recipe.spelling import did_you_mean

_COUNTS = {"concurrency": (1, 256), "retries": (0, 100)}
_MOST_SECONDS = 10**9
_OURS = ("model", "messages", "tools", "stream", "n", "max_tokens", "max_completion_tokens")


def impossible(key: str, model: NamedModel, servers: bool = True) -> Iterator[Fault]:
    if servers and isinstance(model, dict) and "url" in model:
        yield from ((f"{key}.{name}", problem) for name, problem in _server_faults(model))
        return
    name = recipe_of(model) if isinstance(model, dict) and len(model) == 1 else model
    if not (isinstance(name, str) and name.strip()) or "://" in name:
        last = ", `{recipe: NAME}` or `{url: ..., name: ...}`" if servers else " or `{recipe: NAME}`"
        yield key, f"must be a Hub id, a folder{last}"


def _server_faults(values: dict[str, Any]) -> Iterator[Fault]:
    known = [entry.name for entry in fields(Server)]
    for key in values:
        if key not in known and re.search("key|token$", key.lower()):
            yield key, "is no key here; put the API key in an environment variable, named by `key_variable`"
        elif key not in known:
            yield key, f"unknown key{did_you_mean(key, known) or '; the keys here are ' + ', '.join(known)}"
    if not _is_url(values["url"]):
        yield "url", "must be the API's address without `/chat/completions`, as in http://localhost:8080/v1"
    if not (isinstance(name := values.get("name"), str) and name.strip()):
        yield "name", "is required; give the server's name for the model, as text"
    if "key_variable" in values and not re.fullmatch("[A-Z_][A-Z0-9_]*", str(values["key_variable"])):
        yield "key_variable", "must be the name of an environment variable, in capitals, and not the key"
    for key, (least, most) in _COUNTS.items():
        if key in values and not (type(values[key]) is int and least <= values[key] <= most):
            yield key, f"must be a whole number from {least} to {most}"
    if not (type(timeout := values.get("timeout", 1)) in (int, float) and 0 < timeout <= _MOST_SECONDS):
        yield "timeout", f"must be a number of seconds above 0, and at most {_MOST_SECONDS:,}"
    if not _is_json_object(body := values.get("extra_body", {})):
        yield "extra_body", "must be keys with text, numbers or lists of such"
    else:
        yield from ((f"extra_body.{key}", "is set by lm_assets; remove it") for key in body if key in _OURS)


def _is_url(url: Any) -> bool:
    if not (isinstance(url, str) and url.isprintable() and " " not in url):
        return False
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(reachable) and not parts.path.rstrip("/").endswith("/chat/completions")


def _is_json_object(value: Any) -> bool:
    try:
        return json.dumps(value, allow_nan=False).startswith("{")
    except (TypeError, ValueError):
        return False
