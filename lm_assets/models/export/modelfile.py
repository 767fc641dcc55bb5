"""An Ollama Modelfile, whose Go template is worked out from what the chat template renders."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate, probe_tool
from lm_assets.data.tokenizing.template_defaults import DATE, with_real_date

_SYSTEM, _TURN = "Zq7system7qZ", re.compile(r"Zq7turn(\d+)n7qZ")
_TOOL = probe_tool("Zq7tool7qZ")
_RAW = "{{ .Prompt }}"

Frames = dict[tuple[bool, bool], list[str]]
"""The text before and after a user's message, by whether that is the first and whether it is the last."""


class Modelfile(NamedTuple):
    text: str
    differences: list[str]
    """Where Ollama's prompt will not be the one of training. The text holds these as comments."""


def modelfile(
    weights: str, template: ChatTemplate | None, bos: str, stops: list[str], projector: str | None = None
) -> Modelfile:
    """The Modelfile for a GGUF file. Ollama adds `bos` itself. With no template, the prompt is continued."""
    body, differences = _go_template(template, bos) if template else (_RAW, [])
    files = [f"FROM ./{name}" for name in (weights, projector) if name]
    lines = [*(f"# {line}" for line in differences), *files, f'TEMPLATE """{body}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return Modelfile("\n".join(lines) + "\n", differences)


def _go_template(template: ChatTemplate, bos: str) -> tuple[str, list[str]]:
    def gaps(questions: int, system: bool) -> list[str] | None:
        """The text around the turns, unless one of them is refused, left out or repeated."""
        turns = [f"Zq7turn{number}n7qZ" for number in range(2 * questions - 1)]
        parts = _TURN.split(_prompt(template, turns, system).removeprefix(bos))
        complete = parts[1::2] == [str(number) for number in range(len(turns))]
        return parts[::2] if complete and (not system or _SYSTEM in "".join(parts)) else None

    if not (single := gaps(1, False)):
        return _RAW, ["The chat template cannot be put in Ollama's form, so the prompt is passed as it is."]
    differences, kinds, history = [], {}, True
    for system, alone in ((False, single), (True, gaps(1, True))):
        if not alone:
            differences.append("The chat template has no place for a system message, so that is left out.")
            continue
        three = gaps(3, system)
        history &= bool(three)
        three = three or alone * 3
        kinds[system] = {(True, True): alone, (True, False): three[:2], (False, False): three[2:4]}
        kinds[system][False, True] = three[4:]
        if history and (gaps(2, system), gaps(4, system)) != (three[:2] + three[4:], three[:4] + three[2:]):
            differences.append("The chat template marks each turn otherwise, so only three are exact.")
    if not history:
        differences.append("The chat template does not show earlier turns as written, so those are left out.")
    body = _turns(kinds[False], kinds.get(True, kinds[False]), history)
    for written in _pinned_dates(template):
        if written in body and written != DATE:
            differences.append("Ollama writes today's date as YYYY-MM-DD, and the chat template otherwise.")
        body = body.replace(written, '" }}{{ currentDate }}{{ "')
    return body, [*dict.fromkeys(differences), *_unrendered(template)]


def _pinned_dates(template: ChatTemplate) -> list[str]:
    """Each way in which a template writes the day that stands for today in training."""
    if with_real_date(template.source) == template.source:
        return []
    formats = re.findall(r"""strftime_now\(\\?["']([^"'\\]*%(?:-?d|e|F)[^"'\\]*)""", str(template.source))
    days = {date.fromisoformat(DATE).strftime(form) for form in formats}
    return sorted((day for day in days if DATE[:4] in day), key=lambda day: (-len(day), day))


def _turns(plain: Frames, with_system: Frames, history: bool) -> str:
    def frame(side: int, first: bool, last: bool) -> str:
        texts = [frames[first, last][side] for frames in (with_system, plain)]
        around_system = map(_text, texts[0].split(_SYSTEM))
        return _choice("$.System", "{{ $.System }}".join(around_system), _text(texts[1]))

    def by_position(side: int) -> str:
        either = [_choice("$last", frame(side, f, True), frame(side, f, False)) for f in (True, False)]
        return _choice("$first", *either)

    if history:
        before, after = by_position(0), by_position(1)
        turn = (
            '{{ if eq .Role "user" }}' + before + "{{ .Content }}" + after + "{{ $first = false }}"
            '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}'
        )
    else:
        turn = _choice("$last", frame(0, True, True) + "{{ .Content }}" + frame(1, True, True), "")
    return (
        "{{ $first := true }}{{ range $at, $_ := .Messages }}"
        "{{ $last := eq (len (slice $.Messages $at)) 1 }}" + turn + "{{ end }}"
    )


def _unrendered(template: ChatTemplate) -> Iterator[str]:
    """What a chat template can do, and a Go template without functions cannot."""
    if "Zq7tool7qZ" in _prompt(template, ["Hi"], tools=[_TOOL]):
        yield "Tools and tool calls are not rendered."
    if " Zq7 " not in _prompt(template, [" Zq7 "]):
        yield "Training trimmed the space around a message, and Ollama keeps it."
    thought = _prompt(template, ["Hi", "<think>Zq7thought</think>Zq7reply", "Hi"])
    if "Zq7reply" in thought and "Zq7thought" not in thought:
        yield "Training cut the thinking out of earlier replies, and Ollama keeps it."


def _prompt(template: ChatTemplate, turns: list[str], system: bool = False, tools: object = None) -> str:
    """The rendered prompt for these alternating turns, or nothing where the template refuses them."""
    messages = [{"role": "system", "content": _SYSTEM}] if system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    with suppress(BadRow):
        return template.render(messages, tools, prompt=True)
    return ""


def _choice(condition: str, then: str, otherwise: str) -> str:
    return (
        then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"
    )


def _text(text: str) -> str:
    """Quotes text as a Go string, so that braces and quotes stay text. Ollama drops what is not printable."""
    quoted = json.dumps(text, ensure_ascii=False)
    return (
        "{{ " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted) + " }}" if text else ""
    )
