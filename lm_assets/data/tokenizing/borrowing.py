"""Reads another model's chat template from its files. None of that model's code runs."""

import json
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError


def template_of_model(folder: Path, name: str) -> tuple[str | dict[str, str], list[str]]:
    """The chat template in a model's folder, and the added tokens that it writes."""
    try:
        config = _json(folder / "tokenizer_config.json")
        files = {"default": folder / "chat_template.jinja"}
        files |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        templates = {key: path.read_text(encoding="utf-8") for key, path in files.items() if path.is_file()}
        if not templates:
            saved = config.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
            templates = {t["name"]: t["template"] for t in saved} if isinstance(saved, list) else saved or {}
            templates = templates if isinstance(templates, dict) else {"default": templates}
        added = _json(folder / "tokenizer.json").get("added_tokens") or [
            *config.get("added_tokens_decoder", {}).values()
        ]
        tokens = [token["content"] for token in added if token["content"].strip()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"data.template: the tokenizer files of {name} cannot be read ({error!r}).") from None
    if "default" not in templates:
        raise UserError(f"data.template: {name} has no chat template; name a model that is tuned for chat.")
    written = [token for token in tokens if any(token in source for source in templates.values())]
    return templates if len(templates) > 1 else templates["default"], written


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
