"""Helpers that both peers' converters use for datasets and chat templates."""

import re
import zlib
from typing import Any

from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion

Source = dict[str, Any]

CUSTOM_FORMAT = "write the rows as messages, or give the source a `format` of your own"
_USUAL_TAGS = {
    "role": "role from",
    "content": "content value text",
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model ai",
    "tool": "tool function observation function_response ipython tool_response tool_result",
    "function": "function_call tool_call",
}


def tag(out: Conversion, meaning: str, key: Key) -> None:
    """Accepts a config's name for a message's field or role, if it is one that our reader recognises."""
    if {name.lower() for name in key.names()} <= {meaning, *_USUAL_TAGS.get(meaning, "").split()}:
        out.needless("the usual names in a message are recognised", key)
    else:
        out.cannot(key, f"messages with such names are not recognised; {CUSTOM_FORMAT}")


def located(out: Conversion, key: Key, written: str) -> Source:
    """A file, folder or glob. An address may hold a password, so one that is refused is never shown."""
    if "://" not in written:
        return {"path": out.path(written)}
    if not re.fullmatch(r"s3://[^@?]+", written):
        out.cannot(key, "data is read from files, the Hub or a plain s3:// address; download it first")
        return {}
    return {"path": written}


def columns(**roles: str) -> Source:
    return {"columns": {role: name for role, name in roles.items() if name}}


def named_template(out: Conversion, key: Key, name: str) -> None:
    if name in ("chatml", "alpaca"):
        out.put("data.template", name, key)
    else:
        out.differs(
            key,
            "the tokenizer's own chat template is used; if it has none, set `data.template` to the Hub id "
            "of a chat model that has the right one",
        )


def written_template(out: Conversion, key: Key, jinja: str) -> None:
    """Saves an inline template to a file that is named by its hash, so that it replaces no other."""
    path = f"templates/chat-{zlib.crc32(jinja.encode(errors='replace')):08x}.jinja"
    out.files[path] = jinja
    out.put("data.template", path, key)
