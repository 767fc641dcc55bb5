"""Loads the tokenizer as a recipe sets it up. Tokenizing and training share this, so they cannot differ."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_assets.data.tokenizing.template_defaults import with_defaults
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.recipe.spelling import did_you_mean

TEMPLATES = Path(__file__).parent / "templates"
TEMPLATE_NAMES = ("default", "plain", "chatml", "alpaca", "metamath")
_FILE_ENDINGS = (".jinja", ".jinja2", ".j2", ".txt", ".json", ".tmpl")


@dataclass(frozen=True)
class TokenizerSetup:
    add_tokens: list[str]
    template: str | dict[str, str] | None
    """Jinja source, or None to keep the tokenizer's."""
    built_in: str | None
    """The template's name, if it is built in."""
    bos: str
    trust_remote_code: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    date: str | None = None
    markers: list[str] = field(default_factory=list)
    """The tokens that a template from another model writes."""
    for_images: bool = False
    """Whether conversations are laid out as by the model's processor, which may have its own template."""


def names_a_model(project: Path, name: str) -> bool:
    """Whether `data.template` is a model's folder or Hub id, and not a file that may be missing."""
    path = project / os.path.expanduser(name)
    if name.lower() in TEMPLATE_NAMES or path.is_file():
        return False
    hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.is_dir()
    return path.is_dir() or bool(hub_id and path.suffix.lower() not in _FILE_ENDINGS)


def template_source(project: Path, name: str) -> str:
    if name.lower() == "metamath":
        return template_source(project, "alpaca").replace("### Response:\\n", "### Response: ")
    path = TEMPLATES / f"{name.lower()}.jinja" if name.lower() in TEMPLATE_NAMES else project / name
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UserError(
            f"data.template: `{name}` is neither a UTF-8 file nor one of {', '.join(TEMPLATE_NAMES)}, "
            f"nor a model{did_you_mean(name, TEMPLATE_NAMES) or '.'}"
        ) from None


def load_tokenizer(folder: Path, setup: TokenizerSetup) -> Any:
    with IMPORT_LOCK:
        from transformers import AutoTokenizer

    try:
        with IMPORT_LOCK:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=setup.trust_remote_code)
    except Exception as error:
        raise UserError(
            f"The model's tokenizer cannot be loaded ({first_line(error)}); name one in `model.tokenizer`."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise UserError(
            "The model's tokenizer needs a tokenizer.json and an EOS token; "
            "name another in `model.tokenizer`."
        )
    tokenizer.add_tokens(setup.add_tokens, special_tokens=True)
    if missing := [token for token in setup.markers if token not in tokenizer.get_added_vocab()]:
        raise UserError(
            f"data.template: writes tokens that the model lacks; add {missing} to `model.add_tokens`."
        )
    if setup.for_images and setup.template is None:
        tokenizer.chat_template = _processor_template(folder, tokenizer, setup.bos)
    if setup.template is not None and not setup.built_in:
        tokenizer.chat_template = setup.template
    elif setup.template or not tokenizer.chat_template:
        template = str(setup.template or template_source(TEMPLATES, "default"))
        if "<|im_end|>" in template and "<|im_end|>" not in tokenizer.get_vocab():
            raise UserError(
                "data.template: `chatml` needs tokens that the model lacks; "
                "set `model.add_tokens: ['<|im_start|>', '<|im_end|>']`."
            )
        bos = "{{- bos_token }}" if starts_with_bos(tokenizer, setup.bos) else ""
        tokenizer.chat_template = bos + template
    tokenizer.chat_template = with_defaults(
        tokenizer.chat_template, setup.variables, setup.system, setup.date
    )
    return tokenizer


def _processor_template(folder: Path, tokenizer: Any, bos: str) -> Any:
    """A processor prefers chat_template.json, and adds the tokenizer's BOS where the template writes none."""
    template = tokenizer.chat_template
    if (path := folder / "chat_template.json").exists():
        try:
            template = json.loads(path.read_bytes())["chat_template"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"The model's {path.name} is not JSON with a `chat_template`; mend it.") from None
    if not (isinstance(template, str) and starts_with_bos(tokenizer, bos)):
        return template
    return (
        template
        if "bos_token" in template or tokenizer.bos_token in template
        else "{{- bos_token }}" + template
    )


def starts_with_bos(tokenizer: Any, policy: str) -> bool:
    if policy == "always" and tokenizer.bos_token_id is None:
        raise UserError("data.bos: the tokenizer has no BOS token; set `data.bos: auto`.")
    if policy == "auto":
        return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return policy == "always"
