"""Finds a model's stored evaluation, also after its recipe has gone on to another model."""

from collections.abc import Iterable

from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.store.outputs import current_outputs
from lm_assets.store.records import all_builds
from lm_assets.store.result import Result
from lm_assets.store.store import Store


class Evaluations:
    def __init__(self, store: Store) -> None:
        self.store, self._outputs = store, current_outputs(store)
        manifests = (store.manifest(*entry) for entry in store.everywhere("evaluation"))
        self._manifests = [manifest for manifest in manifests if manifest]
        history = sorted(all_builds(store), key=lambda record: record["time"])
        self._last_used = {record["fingerprint"]: place for place, record in enumerate(history)}

    def of(self, ref: str, model: Result, labels: Iterable[str] = ()) -> StoredEvaluation | None:
        """Of several with those entries, the recipe's current one, or else the one that was built last."""
        current, asset = self._outputs.get((ref, "evaluation")), model.manifest["asset"]
        ranked = [
            (
                own["fingerprint"] == current,
                self._last_used.get(own["fingerprint"], -1),
                own["created"],
                own["fingerprint"],
            )
            for own in self._manifests
            if own["inputs"].get(asset) == model.fingerprint
            and own["metrics"]["results"].keys() >= set(labels)
        ]
        results = (
            self.store.find("evaluation", fingerprint) for *_, fingerprint in sorted(ranked, reverse=True)
        )
        return next((StoredEvaluation(self.store, result) for result in results if result), None)
