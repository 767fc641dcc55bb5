"""An Ollama Modelfile, whose Go template is worked out from what the chat template renders."""

import json

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate

_SYSTEM, _ASKED, _REPLY, _AGAIN = (f"Zq7{word}7qZ" for word in ("system", "asked", "reply", "again"))


def modelfile(weights: str, template: ChatTemplate | None, bos: str, stops: list[str]) -> str:
    """Ollama adds `bos` itself. Without a template, the model continues the prompt."""
    body = _go_template(template, bos) if template else "{{ .Prompt }}"
    lines = [f"FROM ./{weights}", f'TEMPLATE """{body}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(template: ChatTemplate, bos: str) -> str:
    def render(*turns: tuple[str, str]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return template.render(messages, prompt=True).removeprefix(bos)

    opening, _, before_reply = render(("user", _ASKED)).partition(_ASKED)
    twice = render(("user", _ASKED), ("assistant", _REPLY), ("user", _AGAIN))
    between = twice.partition(_REPLY)[2].partition(_AGAIN)[0]
    try:
        system = render(("system", _SYSTEM), ("user", _ASKED)).partition(_ASKED)[0]
    except BadRow:  # It takes no system message.
        system = opening
    with_system = "{{ .System }}".join(map(_text, system.split(_SYSTEM)))
    parts = [
        *("{{ if .System }}", with_system, "{{ else }}", _text(opening), "{{ end }}"),
        '{{ $later := false }}{{ range .Messages }}{{ if eq .Role "user" }}',
        *("{{ if $later }}", _text(between), "{{ end }}{{ $later = true }}"),
        *("{{ .Content }}", _text(before_reply)),
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}{{ end }}',
    ]
    return "".join(parts)


def _text(text: str) -> str:
    """As a Go string, so that braces and quotes in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
