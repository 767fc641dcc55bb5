"""Finds a model's stored evaluation, also after its recipe has gone on to another model."""

from collections.abc import Iterable
from typing import Any

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.store.outputs import current_outputs
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.store import Store


class Evaluations:
    def __init__(self, store: Store) -> None:
        self.store, self._outputs = store, current_outputs(store)
        self._manifests = store.manifests("evaluation")
        self._last_used = {
            record["fingerprint"]: place for place, record in enumerate(History(store).records)
        }

    def of(self, ref: str, model: Result, labels: Iterable[str] = ()) -> StoredEvaluation | None:
        """One that has these entries: the recipe's current one, or else the one that was built last."""
        current, asset = self._outputs.get((ref, "evaluation")), model.manifest["asset"]

        def recency(manifest: dict[str, Any]) -> tuple[bool, int, str]:
            fingerprint = manifest["fingerprint"]
            return fingerprint == current, self._last_used.get(fingerprint, -1), manifest["created"]

        of_model = (
            manifest for manifest in self._manifests if manifest["inputs"].get(asset) == model.fingerprint
        )
        for manifest in reversed(sorted(of_model, key=recency)):
            complete = manifest["metrics"]["results"].keys() >= set(labels)
            if complete and (result := self.store.find("evaluation", manifest["fingerprint"])):
                return StoredEvaluation(self.store, result)
        return None
