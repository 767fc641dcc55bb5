"""The training rows of a model that are likeliest to be wrong, as cards."""

from typing import Any

from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.reports.page.cards import Answer, Card, clipped, passage, with_images
from lm_assets.reports.suspects import answered_rows, ranked_rows
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_LISTED, _ANSWERED = 50, 20
_LARGEST_LOADED = 4e9
"""In bytes of its base. A report is often written on a machine that could not run a large model."""


def suspect_cards(store: Store, name: str, model: Result, log: Log) -> dict[str, Any]:
    """Its `cards`, and a `note` on whatever is missing. Neither data nor a base that has gone is a fault."""
    base = store.manifest("base_weights", model.manifest["inputs"]["base_weights"]) or {"files": {}}
    if sum(file["bytes"] for file in base["files"].values()) > _LARGEST_LOADED:
        note = f"The model is too large to load for a report. `lm-assets suspects {name}` adds its answers."
    else:
        try:
            lines = answered_rows(store, model, _LISTED, _ANSWERED, log)
            return {"cards": list(map(_card, lines)), "note": None}
        except UserError as error:
            note = f"The model's answers are missing. {error}"
    try:
        return {"cards": list(map(_card, ranked_rows(store, model, _LISTED))), "note": note}
    except UserError as error:
        return {"cards": [], "note": str(error)}


def _card(line: dict[str, Any]) -> Card:
    question, references = (
        [passage(key, line[key]) for key in keys if line.get(key) is not None]
        for keys in (["question"], ["reference", "rejected"])
    )
    card = Card(
        source=line["source"],
        row=line["row"],
        question=question,
        references=references,
        answers=[None if line.get("answer") is None else Answer(text=clipped(line["answer"]))],
        figures=[("score", line["score"]), ("id", line["id"])],
    )
    return with_images(card, line)
