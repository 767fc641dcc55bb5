"""The training rows that are likeliest to be wrong, by the losses that training computed for them."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lm_assets.errors import UserError
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.progress import Log
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.reports.training_rows import TrainingRow, TrainingRows
from lm_assets.store.result import ROW_LOSSES, Result
from lm_assets.store.store import Store

_SHORT_ANSWER = 16
"""Up to this many targets, the loss of a whole answer counts. A longer one's is scaled to this length."""
_NEIGHBOURS, _STRIDE = 64, 16
_PRIOR_WEIGHT = 0.1


def ranked_rows(store: Store, model: Result, limit: int | None) -> list[dict[str, Any]]:
    """Each row's `source`, `row`, `score`, `id`, `question` and `reference`, likeliest first.

    It loads no model. It raises `UserError` for a model that has no losses of rows.
    """
    return [row.line(score) for row, score in _ranked(store, model, limit)]


def answered_rows(
    store: Store, model: Result, limit: int | None, answered: int | None = None, log: Log = lambda line: None
) -> list[dict[str, Any]]:
    """As `ranked_rows`, with the model's `answer` for the first `answered` rows, or else for all.

    Answers are kept in the store, and the model is loaded only if one is missing.
    """
    ranked, run = _ranked(store, model, limit), model.fingerprint
    asked = {row.id: row for row, _ in ranked[:answered] if row.prompt}
    cache = PredictionCache(store.run_folder(run), store.run_url(run), "row_answers")
    if missing := [row for name, row in asked.items() if name not in cache.known]:
        from lm_assets.reports.row_answers import answer_rows

        keep = cache.add if store.writable else cache.known.update
        answer_rows(store, model, missing, keep, log)
    answers = {name: cache.known[name] for name in asked}
    return [row.line(score) | {"answer": answers.get(row.id)} for row, score in ranked]


def excess_losses(examples: NDArray, losses: NDArray, count: int) -> NDArray:
    """For each of `count` examples, how far its losses were above the median of the visits around them.

    A visit counts for less while that median is high, since a model that gets every row wrong says little
    about any one. An example with no visit gets 0.
    """
    windows = sliding_window_view(np.pad(losses, _NEIGHBOURS // 2, "reflect"), _NEIGHBOURS + 1)
    at = np.arange(len(losses))
    usual = np.interp(at, at[::_STRIDE], np.median(windows[::_STRIDE], axis=1))
    weights = 1 / (1 + usual)
    excess = np.bincount(examples, weights * (losses - usual), count)
    return excess / (np.bincount(examples, weights, count) + _PRIOR_WEIGHT)


def _ranked(store: Store, model: Result, limit: int | None) -> list[tuple[TrainingRow, float]]:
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
    leading, scores = rows.ranked(np.bincount(places, by_pair) / np.bincount(places), limit)
    return list(zip(rows.read(leading), scores.tolist(), strict=True))


def _no_losses(objective: str) -> str:
    if objective in ("grpo", "distill"):
        return f"A `{objective}` run keeps no loss for each row; only supervised and preference training do."
    return (
        "This model was trained before runs kept each row's loss. Train a variant that has them, as with "
        "`lm-assets build --set train.seed=1`, and name that."
    )
