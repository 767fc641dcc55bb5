"""All that a report says, read from the store. No recipe or source file is needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.assets.sweep.side_by_side import Compared, incomparable, table
from lm_assets.progress import Log
from lm_assets.registry.evaluations import Evaluations
from lm_assets.reports.comparison import Changes, compare_models
from lm_assets.reports.page.answer_sheet import answer_sheet
from lm_assets.reports.page.card_images import card_thumbnails
from lm_assets.reports.page.cards import Answer, Card, clipped, passage, with_images
from lm_assets.reports.page.curves import curves
from lm_assets.reports.page.subject import Subject
from lm_assets.reports.page.suspect_cards import suspect_cards
from lm_assets.reports.thumbnails import stored_pictures
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import now

MODELS_WITH_ANSWERS = 8
_FIELD = "field "


def report_content(store: Store, subject: Subject, log: Log) -> dict[str, Any]:
    """What has names that a user chose is in lists, since JavaScript reorders an object's numeric keys."""
    compared, stored = compare_models(store, subject.models), Evaluations(store)
    evaluations = {
        name: replace(evaluation, model_folder=model.path)
        for name, model in subject.models.items()
        if (evaluation := stored.of(name, model))
    }
    models = [model for model, _ in compared]
    changes = {model.recipe: change for model, change in compared}
    entries = list(_entries(evaluations, changes, subject.focus))
    suspects = suspect_cards(store, subject.focus, focus := subject.models[subject.focus], log)
    leading = [*filter(None, [_held_out(focus)]), *suspects["cards"]]
    scored = [card for entry in entries if entry["sheet"] for card in entry["sheet"]["cards"]]
    has_images = any("images" in card for card in (*leading, *scored))
    results = (evaluation.result for evaluation in evaluations.values())
    pictures = stored_pictures(store, focus, results) if has_images else {}
    return {
        "title": subject.title,
        "written": now(),
        "focus": subject.focus,
        "notes": [*subject.notes, *(incomparable(models) or "").splitlines()],
        "models": [_model(model, subject, changes[model.recipe], evaluations) for model in models],
        "table": table(models),
        "varied": list(models[0].settings),
        "evaluations": entries,
        "suspects": suspects,
        "thumbnails": card_thumbnails(leading, scored, pictures),
    }


def _model(
    model: Compared, subject: Subject, changes: Changes, evaluations: dict[str, StoredEvaluation]
) -> dict[str, Any]:
    result = subject.models[model.recipe]
    return {
        "name": model.recipe,
        "asset": result.manifest["asset"],
        "fingerprint": model.fingerprint,
        "created": result.manifest["created"],
        "outcome": subject.outcomes.get(model.recipe),
        "evaluated": model.recipe in evaluations,
        "metrics": model.metrics,
        "settings": sorted(result.manifest["settings"].items()),
        "data_changes": changes.data_changes,
        "curves": list(curves(model.losses).items()),
        "held_out": _held_out(result) if model.recipe == subject.focus else None,
    }


def _held_out(model: Result) -> Card | None:
    """The one prompt that training answered before and after."""
    if not (sample := model.metrics.get("held_out")):
        return None
    texts = (sample["before"], sample["after"])
    card = Card(
        source="",
        row=0,
        question=[passage("prompt", sample["prompt"])],
        references=[passage("reference", sample["reference"])] if sample["reference"] else [],
        answers=[None if text is None else Answer(text=clipped(text)) for text in texts],
    )
    return with_images(card, sample)


def _entries(
    evaluations: dict[str, StoredEvaluation], changes: dict[str, Changes], focus: str
) -> Iterator[dict[str, Any]]:
    """One for each entry of `evaluation` that any model has. Two of one name may differ in their score."""
    entries: dict[tuple[str, str], dict[str, StoredEvaluation]] = {}
    for name, evaluation in evaluations.items():
        for label in evaluation.result.metrics["results"]:
            entries.setdefault((label, evaluation.first_score(label)[0]), {})[name] = evaluation
    for (label, score), having in entries.items():
        with_rows = [name for name in having if label in having[name].labels]
        chosen = sorted(with_rows, key=lambda name: name != focus)[:MODELS_WITH_ANSWERS]
        answering = {name: having[name] for name in with_rows if name in chosen}
        results = {name: evaluation.result.metrics["results"][label] for name, evaluation in having.items()}
        yield {
            "name": label,
            "score": score,
            "results": [
                _result(name, results[name], changes[name].differences.get(label)) for name in results
            ],
            "sheet": answer_sheet(label, answering) if answering else None,
        }


def _result(model: str, result: dict[str, Any], difference: dict[str, Any] | None) -> dict[str, Any]:
    """`difference` is from the report's first model."""
    scores, fields = [], []
    for name, score in result["scores"].items():
        if "fields" in result and name.startswith(_FIELD):
            field = name.removeprefix(_FIELD)
            fields.append({"name": name, "field": field} | score | result["fields"].get(field, {}))
        else:
            scores.append({"name": name} | score)
    return result | {
        "model": model,
        "difference": difference,
        "scores": scores,
        "fields": fields,
        "labels": [{"label": label} | figures for label, figures in result.get("labels", {}).items()],
    }
