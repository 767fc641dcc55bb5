"""What was stored about several models, side by side, and what changed from the first to each other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.assets.sweep.side_by_side import Compared, side_by_side
from lm_assets.data.corpus import RECORDS
from lm_assets.errors import UserError
from lm_assets.recipe.loader import variant_names
from lm_assets.registry.evaluations import Evaluations
from lm_assets.registry.references import find_model, recipe_models
from lm_assets.store.records import History, Record
from lm_assets.store.result import Result
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Changes:
    """From the first model to another."""

    data_changes: list[str]
    answer_changes: dict[str, dict[str, int]]
    """For each entry of the evaluation that both have, how many rows are better and worse."""
    differences: dict[str, dict[str, Any]]
    """For each such entry, the change in its first `score`, with an interval that is paired by row."""


def compare(store: Store, named: list[str]) -> list[tuple[Compared, Changes]]:
    return compare_models(store, named_models(store, named))


def named_models(store: Store, named: list[str]) -> dict[str, Result]:
    """Takes recipes, tags and fingerprints. A sweep's name stands for its variants that are built."""
    built, refs = list(recipe_models(store)), []
    for name in named:
        refs += [variant for variant in variant_names(store.project, name) if variant in built] or [name]
    if not (models := {ref: find_model(store, ref) for ref in refs or built}):
        raise UserError("No model has been trained yet, so there is nothing to compare.")
    return models


def compare_models(store: Store, models: dict[str, Result]) -> list[tuple[Compared, Changes]]:
    stored, history = Evaluations(store), History(store)
    evaluations = {ref: scores for ref, model in models.items() if (scores := stored.of(ref, model))}
    data = {
        ref: history.input(history.latest(models[ref].fingerprint, ref), "training_set") for ref in models
    }
    (first, *others), changes = models, [Changes([], {}, {})]
    for ref in others:
        scored = _score_changes(evaluations.get(ref), evaluations.get(first))
        changes.append(Changes([*_data_changes(store, data[first], data[ref])], *scored))
    compared = side_by_side(store, models, {ref: scores.result for ref, scores in evaluations.items()})
    return list(zip(compared, changes, strict=True))


def _data_changes(store: Store, old: Record, new: Record) -> Iterator[str]:
    """Takes the records of two training sets, since no manifest holds the names of the source files."""
    before, after = (old["files"], new["files"]) if old and new else ({}, {})
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after:
            digest, others = (after[name], before) if name in after else (before[name], after)
            if digest not in others.values():  # Or else it was only renamed.
                yield f"{name} was {'added' if name in after else 'removed'}"
        elif before[name] != after[name]:
            was, now = _row_hashes(store, old, before[name]), _row_hashes(store, new, after[name])
            counts = (
                f": of its {now.total():,} rows, {(now - was).total():,} are new or changed; "
                f"of the earlier {was.total():,}, {(was - now).total():,} are gone or changed"
            )
            yield f"{name} was edited{counts if was and now else ''}"


def _row_hashes(store: Store, training_set: Record, digest: str) -> Counter[int]:
    """The hashes of the records of the file with that content. Empty once they have been collected."""
    for fingerprint, *_ in training_set["inputs"]["packed_shards"]:
        shard = store.manifest("packed_shards", fingerprint)
        corpus = shard and store.find("raw_corpus", shard["inputs"].get("raw_corpus", "-"))
        if corpus and corpus.manifest["inputs"].get("file") == digest:
            return Counter(pq.read_table(corpus.path / RECORDS, columns=["hash"])["hash"].to_pylist())
    return Counter()


def _score_changes(new: StoredEvaluation | None, old: StoredEvaluation | None) -> tuple[Any, Any]:
    if not (new and old):
        return {}, {}
    shared = [label for label in new.labels if label in old.labels]
    tallies = {label: new.review(label, old, 0)["counts"] for label in shared}
    return tallies, {label: change for label in shared if (change := new.difference(label, old))}
