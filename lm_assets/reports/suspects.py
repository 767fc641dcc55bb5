"""The training rows that are likeliest to be wrong, by the losses that training computed for them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lm_assets.data.dataset.index import Segment
from lm_assets.data.tokenizing.sides import Side
from lm_assets.errors import UserError
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.progress import Log
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.reports.training_rows import TrainingRow, TrainingRows
from lm_assets.store.result import ROW_LOSSES, Result
from lm_assets.store.store import Store

_SHORT_ANSWER = 16
"""Up to this many targets, the loss of a whole answer counts. A longer one's is scaled to this length."""
_WINDOW, _STRIDE = 64, 16
_PRIOR_WEIGHT = 0.1
_COMPARED_TOKENS, _ROWS_PER_LABEL = 65_536, 5
"""Rows are compared with their neighbours in a set up to this size, whose answers repeat this often."""
_DISAGREEMENT_WEIGHT = 8
_PARALLEL = 16


def ranked_rows(store: Store, model: Result, limit: int | None) -> list[dict[str, Any]]:
    """Each row's `source`, `row`, `score`, `id`, `question` and `reference`, by the losses alone.

    It loads no model. It raises `UserError` for a model that has no losses of rows.
    """
    rows, scores = _scored_by_losses(store, model)
    return [row.line(score) for row, score in _leading(rows, scores, limit)]


def answered_rows(
    store: Store, model: Result, limit: int | None, answered: int | None = None, log: Log = lambda line: None
) -> list[dict[str, Any]]:
    """As `ranked_rows`, with the model's `answer` for the first `answered` rows, or else for all.

    In a small set of labels, a row also scores higher where the rows that the model finds most like it have
    other labels. What the model computes is kept in the store, so a second call does not load it.
    """
    (rows, scores), run = _scored_by_losses(store, model), model.fingerprint
    kept = PredictionCache(store.run_folder(run), store.run_url(run), "suspects")
    keep: Callable[[dict[str, Any]], None] = kept.add if store.writable else kept.known.update

    @cache
    def loaded() -> Any:
        from lm_assets.serving.chat_model import ChatModel

        (chat := ChatModel(store, model, _PARALLEL)).hold_images(rows.pictures(), rows.features())
        return chat

    if "disagreements" not in kept.known and (labelled := _labelled(rows)):
        from lm_assets.reports.hidden_states import disagreements, target_states

        segments, labels = labelled
        states = target_states(loaded().generator.network, segments, log)
        keep({"disagreements": disagreements(states, labels)})
    scores += _DISAGREEMENT_WEIGHT * np.array(kept.known.get("disagreements", 0))
    leading = _leading(rows, scores, limit)
    asked = {row.id: row for row, _ in leading[:answered] if row.prompt}
    if missing := [row for name, row in asked.items() if name not in kept.known]:
        from lm_assets.reports.row_answers import answer_rows

        answer_rows(loaded(), missing, keep, log)
    answers = {name: kept.known[name] for name in asked}
    return [row.line(score) | {"answer": answers.get(row.id)} for row, score in leading]


def excess_losses(examples: NDArray, losses: NDArray, count: int) -> NDArray:
    """For each of `count` examples, how far its losses were above the median of the visits around them.

    A visit counts for less while that median is high, since a model that gets every row wrong says little
    about any one. An example with no visit gets 0.
    """
    windows = sliding_window_view(np.pad(losses, _WINDOW // 2, "reflect"), _WINDOW + 1)
    at = np.arange(len(losses))
    usual = np.interp(at, at[::_STRIDE], np.median(windows[::_STRIDE], axis=1))
    weights = 1 / (1 + usual)
    excess = np.bincount(examples, weights * (losses - usual), count)
    return excess / (np.bincount(examples, weights, count) + _PRIOR_WEIGHT)


def _scored_by_losses(store: Store, model: Result) -> tuple[TrainingRows, NDArray]:
    objective = stored_setting(model.manifest["settings"], "objective.type")
    if ROW_LOSSES not in model.manifest["files"]:
        raise UserError(_no_losses(objective))
    rows, visits = TrainingRows(store, model), np.load(model.path / ROW_LOSSES)
    visited, losses = visits["example"].astype(np.int64), visits["loss"].astype(np.float64)
    if objective == "sft":
        losses /= np.maximum(rows.target_counts()[visited] / _SHORT_ANSWER, 1)
    examples, documents = rows.pairs()
    by_pair = excess_losses(visited, losses, len(rows.examples))[examples]
    places = rows.documents.searchsorted(documents)
    return rows, np.bincount(places, by_pair) / np.bincount(places)


def _leading(rows: TrainingRows, scores: NDArray, limit: int | None) -> list[tuple[TrainingRow, float]]:
    documents, best = rows.ranked(scores, limit)
    return list(zip(rows.read(documents), best.tolist(), strict=True))


def _labelled(rows: TrainingRows) -> tuple[list[Segment], list[int]] | None:
    """Each document's sequence and the number of its answer, if the set is small and its answers are labels.

    A sequence is left with one target: the first at which any two answers differ.
    """
    examples = map(rows.examples.document, rows.documents.tolist() if rows.tokens <= _COMPARED_TOKENS else ())
    singles = (example[0] for example in examples if len(example) == 1)
    segments = [segment for segment in singles if segment.side == Side.NONE and segment.mask[1:].any()]
    answers = [tuple(segment.ids[1:][segment.mask[1:]].tolist()) for segment in segments]
    numbers = {answer: number for number, answer in enumerate(dict.fromkeys(answers))}
    if len(segments) < len(rows.documents) or not 1 < len(numbers) <= len(segments) / _ROWS_PER_LABEL:
        return None
    columns = enumerate(zip(*numbers, strict=False))
    shared = next((at for at, tokens in columns if len(set(tokens)) > 1), min(map(len, numbers)) - 1)

    def with_one_target(segment: Segment) -> Segment:
        place = np.flatnonzero(segment.mask[1:])[shared] + 1
        return replace(segment, mask=np.arange(len(segment.mask)) == place)

    return list(map(with_one_target, segments)), [numbers[answer] for answer in answers]


def _no_losses(objective: str) -> str:
    if objective in ("grpo", "distill"):
        return f"A `{objective}` run keeps no loss for each row; only supervised and preference training do."
    return (
        "This model was trained before runs kept each row's loss. Train a variant that has them, as with "
        "`lm-assets build --set train.seed=1`, and name that."
    )
