"""Writes a recipe's choices into a chat template, so that serving gives what training saw."""

import json
import re
from datetime import date
from typing import Any

from lm_assets.errors import UserError

DATE = "2025-01-01"
"""Today's date in training and evaluation, so that their tokens do not depend on when they run."""


def with_defaults(
    template: str | dict[str, str], variables: dict[str, Any], system: str | None, day: str | None
) -> str | dict[str, str]:
    """Prefixes a template with the recipe's variables, system message and date, where it needs them."""
    every = "\n".join(template.values()) if isinstance(template, dict) else template
    for name in variables:
        if not re.search(rf"\b{name}\b", every):
            raise UserError(f"data.template_variables: the chat template has no `{name}`; mend or remove it.")
    if day and "strftime_now" not in every:
        raise UserError("data.template_date: the chat template does not read the date; remove the key.")

    def prefixed(source: str) -> str:
        lines = [_default(name, value) for name, value in variables.items()]
        lines += [_system(system)] if system else []
        pinned = _CLOCK.search(source)  # A model that was trained here may have a date already.
        if "strftime_now" in source and (day or not pinned):
            source = _CLOCK.sub("", source)
            clock = _clock(source, date.fromisoformat(day or DATE))
            is_chosen_default = day and clock == _clock(source, date.fromisoformat(DATE))
            lines.append(clock.replace("{{-", "{#- data.template_date #}{{-") if is_chosen_default else clock)
        # Jinja drops the newline that follows each of these.
        return "".join(f"{line}\n" for line in lines) + source

    if isinstance(template, dict):
        return {key: prefixed(source) for key, source in template.items()}
    return prefixed(template)


def with_real_date(template: Any) -> Any:
    """A template as it is saved and served: it writes the day's date again, unless the recipe chose one."""
    if isinstance(template, dict):
        return {key: with_real_date(source) for key, source in template.items()}
    if not (template and (pinned := _CLOCK.search(template))):
        return template
    is_default = pinned[0] == _clock(pinned[0], date.fromisoformat(DATE)) + "\n"
    return template.replace(pinned[0], "") if is_default else template


def _default(name: str, value: Any) -> str:
    return f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"


def _system(text: str) -> str:
    first = _literal([{"role": "system", "content": text}])
    absent = "not messages or messages[0]['role'] not in ['system', 'developer']"
    return f"{{%- if {absent} %}}{{%- set messages = {first} + messages | list %}}{{%- endif %}}"


_CLOCK = re.compile(r"\{%- macro strftime_now\(format\) %\}.*\n")


def _clock(source: str, day: date) -> str:
    codes = sorted(set(re.findall(r"%-?[aAbBdeHIjmMpSyYzZFT]", source)))
    values = {code: day.strftime(code.replace("-", "")) for code in codes}
    values = {code: (value.lstrip("0 ") or "0") if "-" in code else value for code, value in values.items()}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return f"{{%- macro strftime_now(format) %}}{{{{- format{filters} }}}}{{%- endmacro %}}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        # The spaces keep Jinja from reading two braces as the end of a tag.
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
