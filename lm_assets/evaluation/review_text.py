"""Reviewed answers, for a terminal or as Markdown."""

from typing import Any

from lm_assets.progress import printable
from lm_assets.text_tables import PAGE_WIDTH, fenced, literal, wrapped

_CHARACTERS = 600


def tally(counts: dict[str, int]) -> str:
    line = f"{counts['better']:,} better, {counts['worse']:,} worse, {counts['same']:,} the same"
    return line + (f", {counts['not_compared']:,} not comparable." if counts["not_compared"] else ".")


def plain(answers: list[dict[str, Any]], score: str, other: str) -> str:
    return "\n\n".join(f"{_heading(answer, score, other)}\n{_texts(answer, other)}" for answer in answers)


def markdown(answers: list[dict[str, Any]], score: str, other: str) -> str:
    shown = []
    for answer in answers:
        heading, texts = _heading(answer, score, other), _texts(answer, other, PAGE_WIDTH)
        shown.append(f"**{literal(heading)}**\n\n{fenced(texts, 'text')}")
    return "\n\n".join(shown) or "None."


def _heading(answer: dict[str, Any], score: str, other: str) -> str:
    beside = "" if answer["other_score"] is None else f" ({other}: {answer['other_score']:.3g})"
    heading = f"{answer['source']}, row {answer['row']}: {score} {answer['score']:.3g}{beside}"
    return printable(heading).replace("\n", "\\n")


def _texts(answer: dict[str, Any], other: str, page_width: int | None = None) -> str:
    """Every line of a text is indented, so that none can pass for a title. A terminal wraps lines itself."""
    titled = [(key.capitalize(), answer.get(key)) for key in ("question", "reference", "rejected", "answer")]
    titled += [(other[0].upper() + other[1:], answer["other_answer"])]
    titled += [("Judge", verdict["reply"]) for verdict in answer.get("verdicts", ())]
    shown = [(title, text.strip()) for title, text in titled if text is not None]
    width = max((len(title) for title, _ in shown), default=0)
    lines = []
    for title, text in shown:
        if len(text) > _CHARACTERS:
            text = f"{text[: _CHARACTERS // 2]} [...] {text[-_CHARACTERS // 2 :]}"
        pieces = printable(text).splitlines() or ["(empty)"]
        if page_width:
            room = max(page_width - width - 4, page_width // 3)
            pieces = [piece for line in pieces for piece in wrapped(line, room)]
        for place, line in enumerate(pieces):
            lines.append(f"  {'' if place else title:{width}}  {line}".rstrip())
    return "\n".join(lines)
